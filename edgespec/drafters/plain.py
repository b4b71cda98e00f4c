from edgespec.drafters.base import HistoryDrafter
from edgespec.tree import Tree


class NoDrafter(HistoryDrafter):
    """Plain decoding: a tree of one row."""

    name = "none"
    sizing = "whole"
    most_rows = 1

    def draft(self, budget: int) -> Tree:
        return Tree(self.history[-1:], [-1])
