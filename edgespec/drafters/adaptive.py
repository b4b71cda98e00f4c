import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.base import Drafter
from edgespec.drafters.prior import Prior
from edgespec.native import binding
from edgespec.tree import Predictions, Tree

#: In hundredths. `python -m scripts.fit_drafter` writes it.
STARTING_WEIGHTS = Path(__file__).with_name("adaptive_weights.json")


class AdaptiveRacer(Drafter):
    """kernels/drafters/adaptive.cpp has the method."""

    name = "racer-adaptive"
    reads: tuple[str, ...] = ("vocab_size", "prior")
    observes_prompt = True
    # Its matches cover the earlier rows nearly as well.
    enough_prompt_rows = 256
    sizing = "chances"

    def __init__(self, vocab_size: int, prior: Prior | None = None) -> None:
        prior = prior or Prior(starting_weights())
        self._native = binding.Adaptive(vocab_size, prior.weights, prior.entries)

    @staticmethod
    def memory_bytes(vocab_size: int) -> int:
        """Without a prior."""
        return 21_000_000 + 8 * vocab_size

    def weights(self) -> NDArray[np.float32]:
        return self._native.weights()

    def begin(self, history: Sequence[int]) -> None:
        self._native.begin(history, self.sampling.temperature, self.sampling.seed, self.image_rows)

    def extend(self, tokens: Sequence[int]) -> None:
        self._native.extend(tokens)

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        self._native.observe(tree, predictions)

    def observe_prompt(self, start: int, tokens: Sequence[int], predictions: Predictions) -> None:
        self._native.observe_prompt(start, predictions)

    def draft(self, budget: int) -> Tree:
        return self._native.draft(budget)


@functools.cache
def starting_weights() -> NDArray[np.float32]:
    return np.array(json.loads(STARTING_WEIGHTS.read_bytes()), np.float32) / np.float32(100)
