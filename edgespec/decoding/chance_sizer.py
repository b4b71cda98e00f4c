"""Cutting each draft where its rows stop paying for their time."""

import itertools
import math
from collections.abc import Mapping, Sequence

from edgespec.decoding.row_costs import SIZES
from edgespec.decoding.tree_size import TreeSizer
from edgespec.tree import Tree

# A step's time is a level, which load, clocks and context move quickly, times its size's cost.
_LEVEL_RATE = 0.25
# Costs change all together, as when the cores slow down and the memory does not; and one by one.
_SLOPE_RATE, _COST_RATE = 0.04, 0.02
# One step that was held up must not teach much.
_LARGEST_SURPRISE = 0.25
_MOST_DRAFTING = 3.0
# A cost of exactly nothing could never be scaled up again.
_LEAST_ROW_COST = 0.001
_LEAST_DRAFTED_ROWS = 12
_YIELD_RATE = 0.02
# So often, a neighbouring size is tried, or its cost would never be corrected.
_STEPS_PER_TRIAL = 40


class ChanceTreeSizer(TreeSizer):
    """Takes the size with the most expected tokens, less what its time would yield on average.

    That maximises the speed of the whole answer. The best ratio in each step would not: it spends
    too little time on the steps that are easy to predict.
    """

    def __init__(self, costs: Mapping[int, float], *, follows_times: bool = True) -> None:
        super().__init__(SIZES[-1])
        largest = max(costs)
        self.costs = {rows: costs.get(rows, costs[largest] * rows / largest) for rows in SIZES}
        self._follows_times = follows_times
        self._level: float | None = None
        #: The share of recent steps' time that went to rows after the first.
        self._usual_extra = 0.0
        self._steps = 0
        self._mean_tokens, self._mean_cost = 1.2, 1.0
        #: In steps of one row. A draft head makes it count.
        self._mean_drafting = 0.0
        self._row_seconds = 0.0

    @property
    def step_seconds(self) -> float | None:
        return self._row_seconds * (self._mean_cost + self._mean_drafting) or None

    def rows_to_verify(self, draft: Tree) -> Tree:
        if draft.chances is None:
            return draft
        expected = list(itertools.accumulate(draft.chances))
        price = self._mean_tokens / (self._mean_cost + self._mean_drafting)
        sizes = SIZES[: SIZES.index(_padded(len(draft))) + 1]
        gains = [expected[min(n, len(draft)) - 1] - price * self.costs[n] for n in sizes]
        best = gains.index(max(gains))
        self._steps += 1
        if self._follows_times and self._steps % _STEPS_PER_TRIAL == 0:
            best += 1 if self._steps // _STEPS_PER_TRIAL % 2 else -1
        rows = sizes[min(max(best, 0), len(sizes) - 1)]
        self._mean_cost += _YIELD_RATE * (self.costs[rows] - self._mean_cost)
        # Drafting rows that will be cut off takes time too.
        self._rows = _padded(min(max(2 * rows, _LEAST_DRAFTED_ROWS), SIZES[-1]))
        return draft.first(rows)

    def learn(self, draft: Tree, chosen: Sequence[int]) -> None:
        self._mean_tokens += _YIELD_RATE * (len(chosen) - self._mean_tokens)

    def begin(self) -> None:
        self._level = None

    def learn_time(self, rows: int, seconds: float, drafting_s: float = 0.0) -> None:
        if not self._follows_times or rows not in self.costs or seconds <= 0:
            return
        level = seconds / self.costs[rows]
        extra = 1 - self.costs[1] / self.costs[rows]
        if self._level is None:
            self._level, self._usual_extra = level, extra
        surprise = min(max(math.log(level / self._level), -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self._level *= math.exp(_LEVEL_RATE * surprise)
        # Only a size that differs from recent ones tells the slope from the level.
        novelty = extra - self._usual_extra
        self._usual_extra += _LEVEL_RATE * novelty
        slope = math.exp(_SLOPE_RATE * surprise * novelty / (novelty**2 + 0.005))
        self.costs[rows] *= math.exp(_COST_RATE * surprise)
        base = min(self.costs[1], self.costs[rows])
        self.costs = {
            n: 1 + slope * max(cost / base - 1, _LEAST_ROW_COST * (n - 1))
            for n, cost in self.costs.items()
        } | {1: 1.0}
        self._row_seconds = self._level = self._level * base
        drafting = min(drafting_s / self._level, _MOST_DRAFTING)
        self._mean_drafting += _YIELD_RATE * (drafting - self._mean_drafting)
        # More rows never cost less, which also carries the news to sizes that are not in use.
        for other, cost in self.costs.items():
            self.costs[other] = (max if other > rows else min)(cost, self.costs[rows])


def _padded(rows: int) -> int:
    return next(size for size in SIZES if size >= rows)
