"""What the reference computes for a short prompt, kept small enough for the manifest."""

from collections.abc import Sequence

import numpy as np

from edgespec.bundle.manifest import KnownAnswer
from edgespec.bundle.tensors import Floats

PROMPT_TOKENS = 24
_ROWS = 8
_BEST_IDS = 8
_SPREAD_IDS = 24


def record_known_answer(tokens: Sequence[int], logits: Floats) -> KnownAnswer:
    """From the logits of every row of a text. Only its start is used."""
    prompt = list(tokens[:PROMPT_TOKENS])
    rows = logits[: len(prompt)][-_ROWS:]
    spread = np.linspace(0, logits.shape[1] - 1, _SPREAD_IDS).astype(int)
    ids = [[*np.argsort(-row)[:_BEST_IDS].tolist(), *spread.tolist()] for row in rows]
    values = [[float(f"{x:.7g}") for x in row[some]] for row, some in zip(rows, ids, strict=True)]
    return KnownAnswer(prompt, ids, values)


def known_answer_error(known: KnownAnswer, logits: Floats) -> float:
    """The RMS error of the prompt's last rows, relative to the spread of their logits.

    It is about 1 for nonsense. Each row's mean is taken out, since it changes no probability.
    """
    expected = np.array(known.logits)
    errors = np.take_along_axis(logits, np.array(known.ids), axis=1) - expected
    return float(np.sqrt(errors.var(axis=1).mean() / max(expected.var(axis=1).mean(), 1e-12)))
