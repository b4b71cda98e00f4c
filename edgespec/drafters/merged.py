"""`racer-adaptive` with a trained head's guesses, in the steps where they pay for their time."""

import functools
import itertools
import json
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.guesser import Guesser
from edgespec.drafters.prior import Prior
from edgespec.tree import Tree

#: In hundredths. `python -m scripts.fit_merging` writes it.
MERGING_WEIGHTS = Path(__file__).with_name("merging_weights.json")

# In tokens: what a round must add where drafts may not depend on times.
_UNTIMED_COST = 0.02
# The share of the time for rounds that seem not to pay, which is how that estimate is corrected.
_PROBING_SHARE = 0.005
_MOST_CREDIT = 2.0
_TIME_RATE = 0.05
# One round that was held up must not teach much.
_LARGEST_SURPRISE = 1.5


class MergedRacer(AdaptiveRacer):
    """kernels/drafters/merge_model.h has the chances. A round runs the head on a few rows."""

    name = "racer-merged"
    reads = ("vocab_size", "draft_head", "prior")
    needs = ("draft_head",)

    def __init__(self, vocab_size: int, draft_head: Guesser, prior: Prior | None = None) -> None:
        super().__init__(vocab_size, prior)
        self._native.merge_with_head(starting_merging_weights())
        self._head, self._length = draft_head, 0
        #: Of a round, by its rows. The root's is under 0, since it also catches up.
        self._seconds: dict[int, float] = {}
        #: Tokens' worth of time that it may spend on probing.
        self._credit = 0.0

    def merging_weights(self) -> NDArray[np.float32]:
        return self._native.merging_weights()

    def begin(self, history: Sequence[int]) -> None:
        super().begin(history)
        self._length = len(history)

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        self._length += len(tokens)
        self._credit = min(self._credit + _PROBING_SHARE * len(tokens), _MOST_CREDIT)

    def draft(self, budget: int) -> Tree:
        levels = self._head.levels(self._length) if budget > 1 else 0
        tree = self._native.draft(budget)
        while levels:
            parents, tokens, gains = self._native.frontier(levels)
            if not (rows := self._rows_worth_running(gains, is_root=parents[:1] == [-1])):
                break
            start, parents, tokens = time.perf_counter(), parents[:rows], tokens[:rows]
            self._native.add_guesses(parents, tokens, self._head.guess(parents, tokens))
            tree = self._native.draft(budget)
            self._learn_time(0 if parents[0] < 0 else rows, time.perf_counter() - start)
        return tree

    def _rows_worth_running(self, gains: list[float], *, is_root: bool) -> int:
        """`gains` are the tokens that each row's guesses are expected to add, most first."""
        if not gains:
            return 0
        costs = [self._cost(0 if is_root else rows) for rows in range(1, len(gains) + 1)]
        profits = [
            gain - cost for gain, cost in zip(itertools.accumulate(gains), costs, strict=True)
        ]
        if (best := max(profits)) > 0:
            return profits.index(best) + 1
        # The root's probe leaves credit for a deeper one.
        if self._credit >= min(costs[0] * (2 if is_root else 1), _MOST_CREDIT) and self.price:
            self._credit -= costs[0]
            return 1
        return 0

    def _cost(self, rows: int) -> float:
        """In tokens. A size that has not been timed is taken to cost as the next smaller one."""
        if self.price is None:
            return _UNTIMED_COST
        known = (self._seconds[n] for n in range(rows, -1, -1) if n in self._seconds)
        return self.price * next(known, 0.0)

    def _learn_time(self, rows: int, seconds: float) -> None:
        usual = self._seconds.get(rows, seconds)
        # A first round is slow, so a much faster one is believed at once.
        usual = min(usual, _LARGEST_SURPRISE * seconds)
        self._seconds[rows] = usual + _TIME_RATE * (min(seconds, _LARGEST_SURPRISE * usual) - usual)


@functools.cache
def starting_merging_weights() -> NDArray[np.float32]:
    return np.array(json.loads(MERGING_WEIGHTS.read_bytes()), np.float32) / np.float32(100)
