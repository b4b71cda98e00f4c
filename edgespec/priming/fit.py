"""The chance model's weights for one model and its prior."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.adaptive import AdaptiveRacer, starting_weights
from edgespec.drafters.prior import Prior
from edgespec.drafters.transcript import Transcript
from edgespec.priming.table import prior_entries
from edgespec.sampling import Sampling

_FOLDS, _FITTED_FOLDS = 8, 4
# The live tables start empty this often, since that is when a prior matters most.
_TEXTS_PER_START = 12
# About what a step accepts.
_ROWS = 2
_TEMPERATURE = 0.8


def fitted_weights(transcripts: Sequence[Transcript], vocab_size: int) -> NDArray[np.float32]:
    """Each text meets a table that was made without it, or the table would seem infallible."""
    weights, snapshots = starting_weights(), []
    for fold in range(_FITTED_FOLDS):
        held_out = transcripts[fold::_FOLDS]
        others = [text for at, text in enumerate(transcripts) if at % _FOLDS != fold]
        if not (held_out and others):
            break
        entries = prior_entries(others)
        for first in range(0, len(held_out), _TEXTS_PER_START):
            for temperature in (0, _TEMPERATURE):
                drafter = AdaptiveRacer(vocab_size, Prior(weights, entries))
                for at in range(first, min(first + _TEXTS_PER_START, len(held_out))):
                    sampling = Sampling(temperature=temperature, seed=at * _FOLDS + fold)
                    held_out[at].teach(drafter, sampling, _ROWS)
                weights = drafter.weights()
            snapshots.append(weights)
    # The mean of the later ones has less of the last texts' noise.
    return np.mean(snapshots[len(snapshots) // 2 :] or [weights], axis=0, dtype=np.float32)
