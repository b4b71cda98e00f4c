from collections.abc import Sequence

from edgespec.drafters.base import Drafter
from edgespec.tree import Tree


class NoDrafter(Drafter):
    """Plain decoding: a tree of one row."""

    name = "none"

    def __init__(self) -> None:
        self._root = 0

    def begin(self, history: Sequence[int]) -> None:
        self._root = history[-1]

    def extend(self, tokens: Sequence[int]) -> None:
        self._root = tokens[-1]

    def draft(self, budget: int) -> Tree:
        return Tree([self._root], [-1])
