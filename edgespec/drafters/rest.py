from collections.abc import Iterator

from edgespec.drafters.base import HistoryDrafter
from edgespec.drafters.datastore import Datastore, Range
from edgespec.drafters.growing import GrowingTree
from edgespec.tree import Tree

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 16
_MOST_OCCURRENCES = 5000
_DEPTH = 10


class Rest(HistoryDrafter):
    """The commonest continuations of the longest match in a corpus (He et al., 2023)."""

    name = "rest"
    reads = needs = ("datastore",)

    def __init__(self, datastore: Datastore) -> None:
        self._datastore = datastore

    def draft(self, budget: int) -> Tree:
        def children(found: Range) -> Iterator[tuple[float, int, Range]]:
            return (
                (r.count, token, r) for token, r in self._datastore.continuations(found, budget)
            )

        growing = GrowingTree(self.history[-1], budget)
        match = self._datastore.longest_suffix(self.history, _LONGEST_MATCH)
        if match.length >= _SHORTEST_MATCH:
            stop = min(match.stop, match.start + _MOST_OCCURRENCES)
            growing.add_best_first(Range(match.start, stop, match.length), children, _DEPTH)
        return growing.tree
