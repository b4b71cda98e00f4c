"""Building a draft."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

from edgespec.tree import TOP_K, Tree

State = TypeVar("State")


class GrowingTree:
    """A path that is proposed twice costs one row."""

    def __init__(self, root: int, budget: int) -> None:
        self.tree = Tree([root], [-1])
        self.budget = budget
        self._rows: dict[tuple[int, int], int] = {}

    def add(self, parent: int, token: int) -> int | None:
        """The row, or None if there is no room for it."""
        if (parent, token) not in self._rows and len(self.tree) < self.budget:
            self._rows[parent, token] = len(self.tree)
            self.tree.tokens.append(token)
            self.tree.parents.append(parent)
        return self._rows.get((parent, token))

    def add_chain(self, tokens: Iterable[int]) -> None:
        row: int | None = 0
        for token in tokens:
            row = None if row is None else self.add(row, token)

    def add_best_first(
        self,
        start: State,
        children: Callable[[State], Iterable[tuple[float, int, State]]],
        most_depth: int,
        most_per_depth: int | None = None,
    ) -> None:
        """`children` gives scores, tokens and states. On a tie, the shallower node wins."""
        order, per_depth = itertools.count(), [0] * (most_depth + 1)
        offers: list[tuple[float, int, int, int, int, State]] = []

        def offer(row: int, state: State, depth: int) -> None:
            for score, token, child in children(state) if depth < most_depth else ():
                heapq.heappush(offers, (-score, depth + 1, next(order), row, token, child))

        offer(0, start, 0)
        while offers and len(self.tree) < self.budget:
            _, depth, _, parent, token, state = heapq.heappop(offers)
            if per_depth[depth] != most_per_depth and (row := self.add(parent, token)):
                per_depth[depth] += 1
                offer(row, state, depth)


@functools.cache
def fixed_nodes(shape: str, budget: int) -> list[tuple[int, int, int]]:
    """Each node's number, parent and rank. A small budget keeps the likeliest.

    `shape` has each node's number of children, breadth-first, with a bar between depths.
    """
    nodes, chances = [], [1.0]
    for parent, count in enumerate(shape.replace("|", "").split()):
        for rank in range(int(count)):
            nodes.append((len(chances), parent, rank))
            chances.append(chances[parent] * 0.45 / (rank + 1) ** 1.5 * (rank < TOP_K))
    nodes = [node for node in nodes if chances[node[0]]]
    return sorted(sorted(nodes, key=lambda node: -chances[node[0]])[: budget - 1])
