"""The chance model's weights for one model and its prior."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.adaptive import AdaptiveRacer, starting_weights
from edgespec.drafters.prior import Prior
from edgespec.drafters.transcript import Transcript
from edgespec.priming.table import prior_entries
from edgespec.sampling import Sampling

_MOST_HELD_OUT = 200
# The live tables start empty this often, since that is when a prior matters most.
_TEXTS_PER_START = 12
# About what a step accepts.
_ROWS = 2
_TEMPERATURE = 0.8


def fitted_weights(
    studied: Sequence[Transcript], others: Sequence[Transcript], vocab_size: int
) -> NDArray[np.float32]:
    """Some of `studied` meet a table that was made without them, or it would seem infallible."""
    count = min(_MOST_HELD_OUT, len(studied), (len(studied) + len(others)) // 4)
    entries = prior_entries([*studied[count:], *others])
    weights, snapshots = starting_weights(), []
    for first in range(0, count, _TEXTS_PER_START):
        for temperature in (0, _TEMPERATURE):
            drafter = AdaptiveRacer(vocab_size, Prior(weights, entries))
            for at in range(first, min(first + _TEXTS_PER_START, count)):
                studied[at].teach(drafter, Sampling(temperature=temperature, seed=at), _ROWS)
            weights = drafter.weights()
        snapshots.append(weights)
    # The mean of the later ones has less of the last texts' noise.
    return np.asarray(np.mean(snapshots[len(snapshots) // 2 :] or [weights], axis=0), np.float32)
