"""How many rows to verify in each step."""

import math
from collections.abc import Mapping, Sequence

from edgespec.tree import Tree

# The weight of the newest step in the estimate of how predictable the text is.
_LEARNING_RATE = 0.04


def typical_gain(rows: int) -> float:
    """Draft tokens that RACER gets accepted per step, on ordinary text.

    A fit to SmolLM2-360M-Instruct's answers to benchmarks/prompts.txt.
    """
    return 0.145 * math.log2(rows)


class TreeSizer:
    """The same size in every step."""

    def __init__(self, rows: int) -> None:
        self._rows = rows

    @property
    def step_seconds(self) -> float | None:
        """Of a recent step with its drafting, if it follows times."""
        return None

    def begin(self) -> None:
        """A new answer starts."""

    def rows_to_draft(self) -> int:
        return self._rows

    def rows_to_verify(self, draft: Tree) -> Tree:
        return draft

    def learn(self, draft: Tree, chosen: Sequence[int]) -> None:
        """`chosen` are the tokens that followed the draft's root."""

    def learn_time(self, rows: int, seconds: float, drafting_s: float = 0.0) -> None:
        """Of the pass that has just verified a tree, and of the draft before it."""


class MeasuredTreeSizer(TreeSizer):
    """The size with the most expected tokens per unit of measured cost.

    The expectation is the typical gain, scaled by how recent drafts compared with it. So trees grow
    on repetitive text, and shrink to one row where speculation does not pay. At one row, a draft is
    still made and compared with the token that came, which costs no row and lets trees grow back.
    """

    def __init__(self, costs: Mapping[int, float]) -> None:
        self._options = [(rows, typical_gain(rows), cost) for rows, cost in costs.items()]
        self.begin()

    def begin(self) -> None:
        self._predictability = 1.0
        self._resize()

    def rows_to_draft(self) -> int:
        return self._rows if self._rows > 1 else self._smallest_useful_size()

    def rows_to_verify(self, draft: Tree) -> Tree:
        return draft if self._rows > 1 else draft.cut_to(1)

    def learn(self, draft: Tree, chosen: Sequence[int]) -> None:
        if len(draft) == 1:
            return
        accepted = len(chosen) - 1 if self._rows > 1 else int(draft.child(0, chosen[0]) is not None)
        observed = accepted / typical_gain(len(draft))
        self._predictability += _LEARNING_RATE * (observed - self._predictability)
        self._resize()

    def _resize(self) -> None:
        _, self._rows = max(
            ((1 + self._predictability * gain) / cost, rows) for rows, gain, cost in self._options
        )

    def _smallest_useful_size(self) -> int:
        """The size that would be the first to pay, as the text gets more predictable."""
        return min(((cost - 1) / gain, rows) for rows, gain, cost in self._options if rows > 1)[1]
