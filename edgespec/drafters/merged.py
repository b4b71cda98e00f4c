"""`racer-adaptive` with a trained head's guesses, in the steps where they pay for their time."""

import functools
import itertools
import json
import operator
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

# In steps: what a round must add where drafts may not depend on times.
_UNTIMED_COST = 0.02
# The share of the time for rounds that seem not to pay, which is how that estimate is corrected.
_PROBING_SHARE = 0.003
_PROBES_IN_A_RUN, _MOST_CREDIT = 3, 2.0
# Tokens since the head last ran. After the second, even weighing a round waits for the next probe.
_USUAL_WAITING, _LONGEST_WAKEFUL = 8, 48
_TIME_RATE = 0.05
# They touch new memory, and take many times as long.
_COLD_ROUNDS = 3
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
        #: Steps' worth of time that it may spend on probing.
        self._credit, self._is_probing = 0.0, False
        #: Tokens since the head last ran.
        self._waiting = 0
        self._rounds = 0

    def merging_weights(self) -> NDArray[np.float32]:
        return self._native.merging_weights()

    def begin(self, history: Sequence[int]) -> None:
        super().begin(history)
        self._length = len(history) + self.image_rows

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        self._length += len(tokens)
        self._credit = min(self._credit + _PROBING_SHARE, _MOST_CREDIT)
        self._waiting += len(tokens)

    def draft(self, budget: int) -> Tree:
        has_rested = self._waiting > _LONGEST_WAKEFUL and self.step_seconds is not None
        is_asleep = has_rested and not self._can_probe(self._cost(0))
        levels = 0 if is_asleep or budget == 1 else self._head.levels(self._length)
        # Two rows are enough to decide on the root's round, which is likely if one has just run.
        is_hasty = levels and self._waiting <= _USUAL_WAITING
        tree = self._native.draft(2 if is_hasty else budget)
        while levels and self._round(levels):
            tree, is_hasty = self._native.draft(budget), False
        return self._native.draft(budget) if is_hasty else tree

    def _round(self, levels: int) -> bool:
        parents, tokens, gains = self._native.frontier(levels)
        is_root = parents[:1] == [-1]
        if not (rows := self._rows_worth_running(gains, is_root=is_root)):
            return False
        start, parents, tokens = time.perf_counter(), parents[:rows], tokens[:rows]
        self._native.add_guesses(parents, tokens, self._head.guess(parents, tokens))
        self._learn_time(0 if is_root else rows, time.perf_counter() - start)
        self._waiting = 0
        return True

    def _rows_worth_running(self, gains: list[float], *, is_root: bool) -> int:
        """`gains` are the right children that each row's guesses should add, most first.

        Such a child brings about as many tokens as a root does, so it is worth a step.
        """
        if not gains:
            return 0
        costs = [self._cost(0 if is_root else rows) for rows in range(1, len(gains) + 1)]
        profits = list(map(operator.sub, itertools.accumulate(gains), costs))
        if (best := max(profits)) > 0:
            return profits.index(best) + 1
        self._is_probing = self._can_probe(costs[0])
        self._credit -= costs[0] * self._is_probing
        return int(self._is_probing)

    def _can_probe(self, cost: float) -> bool:
        """Probes come in runs, to reach a deeper row and a root with nothing to catch up on."""
        wanted = cost * (1 if self._is_probing else _PROBES_IN_A_RUN)
        return self.step_seconds is not None and self._credit >= min(wanted, _MOST_CREDIT)

    def _cost(self, rows: int) -> float:
        """In steps. A size that has not been timed is taken to cost as the next smaller one."""
        if self.step_seconds is None:
            return _UNTIMED_COST
        while rows and rows not in self._seconds:
            rows -= 1
        return self._seconds.get(rows, 0.0) / self.step_seconds

    def _learn_time(self, rows: int, seconds: float) -> None:
        self._rounds += 1
        if self._rounds <= _COLD_ROUNDS:
            return
        usual = self._seconds.get(rows, seconds)
        # The first of a size may have been held up, so a much faster one is believed at once.
        usual = min(usual, _LARGEST_SURPRISE * seconds)
        # Catching up after a rest must not make the next rest longer.
        most = usual * (_LARGEST_SURPRISE if self._waiting <= _USUAL_WAITING else 1)
        self._seconds[rows] = usual + _TIME_RATE * (min(seconds, most) - usual)


@functools.cache
def starting_merging_weights() -> NDArray[np.float32]:
    return np.array(json.loads(MERGING_WEIGHTS.read_bytes()), np.float32) / np.float32(100)
