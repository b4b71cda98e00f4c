"""What the model computes for each token of a given text."""

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.drafters.transcript import Transcript
from edgespec.tree import TOP_K, Predictions, StateRows, common_length


def transcribe(
    backend: Backend, tokens: list[int], prompt_tokens: int, before: Transcript | None = None
) -> Transcript:
    """Leaves `tokens` in the KV cache. If `before` is there, what both share is not run again."""
    ids = np.empty((len(tokens), TOP_K), np.int32)
    probabilities, known = np.empty(ids.shape, np.float32), 0
    if before:
        known = common_length(before.tokens, tokens)
        shared = before.predictions.rows(0, known)
        ids[:known], probabilities[:known] = shared.ids, shared.probabilities
    known = backend.rewind(known)
    for start in range(known, len(tokens), backend.prefill_rows):
        rows = slice(start, start + backend.prefill_rows)
        predicted = backend.prefill(tokens[rows], 0)
        ids[rows], probabilities[rows] = predicted.ids, predicted.probabilities
        backend.keep(range(len(predicted.ids)))
    return Transcript(tokens, prompt_tokens, Predictions(ids, probabilities))


def hidden_states(backend: Backend, tokens: list[int], known: int = 0) -> NDArray[np.float32]:
    """The backend's taps, side by side, for the rows after the `known` that its cache holds."""
    backend.append(tokens[backend.rewind(known) : known])
    pieces = []
    for start in range(known, len(tokens), backend.prefill_rows):
        chunk = tokens[start : start + backend.prefill_rows]
        backend.prefill(chunk, len(chunk), states=StateRows(destination=0))
        backend.keep(range(len(chunk)))
        pieces.append(backend.read_states(0, len(chunk)))
    return np.concatenate(pieces)
