"""EAGLE, EAGLE-2 and EAGLE-3 (Li et al., 2024 and 2025)."""

import math
from typing import NamedTuple

from edgespec.drafters.guesser import FixedTreeDrafter, HeadDrafter
from edgespec.tree import TOP_K, Tree

_LEVELS = 6


class Eagle(FixedTreeDrafter):
    name = "eagle"
    head_methods = ("eagle",)
    shape = "4 | 3 2 2 1 | 3 2 2 1 0 0 0 0 | 3 0 0 0 0 0 0 0 | 2 0 0"


class _Node(NamedTuple):
    """Sorting puts the likeliest first, and parents before their children."""

    surprise: float
    depth: int
    #: Its parent's row in the head's tree.
    parent: int
    token: int


class Eagle2(HeadDrafter):
    """Expands the best nodes of each depth, and keeps the best of all."""

    name = "eagle2"
    head_methods: tuple[str, ...] = ("eagle",)
    sizing = "chances"

    def _grow(self, budget: int, levels: int) -> Tree:
        best = frontier = [_Node(0.0, 0, -1, self.history[-1])]
        expanded: list[_Node] = []
        for depth in range(min(levels, _LEVELS)):
            _, depths, parents, tokens = zip(*frontier, strict=True)
            for node, guesses in zip(frontier, self._guess(parents, tokens, depths), strict=True):
                row = len(expanded)
                best = best + [_Node(node.surprise - s, depth + 1, row, t) for t, s in guesses]
                expanded.append(node)
            best = sorted(best)[:budget]
            # No child of any other node could still enter the tree.
            frontier = [node for node in best[: budget - 1] if node.depth > depth][:TOP_K]
            if not frontier:
                break
        rows = {node: row for row, node in enumerate(best)}
        return Tree(
            [node.token for node in best],
            [-1, *(rows[expanded[node.parent]] for node in best[1:])],
            [math.exp(-node.surprise) for node in best],
        )


class Eagle3(Eagle2):
    """Another network, with the same tree."""

    name = "eagle3"
    head_methods = ("eagle3",)


class Mtp(Eagle2):
    """The same tree for the heads that Qwen3.5 and Gemma 4 come with."""

    name = "mtp"
    head_methods = ("mtp", "assistant")
