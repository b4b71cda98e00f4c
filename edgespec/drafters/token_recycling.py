from collections.abc import Sequence

import numpy as np

from edgespec.drafters.base import HistoryDrafter
from edgespec.drafters.growing import fixed_nodes
from edgespec.tree import TOP_K, Predictions, Tree

_SHAPE = (
    "8 | 8 4 3 2 1 1 1 1 | 8 3 2 1 1 1 1 1 2 1 0 0 1 0 0 1 0 1 1 0 0 | "
    "5 2 1 1 1 0 0 0 1 0 0 1 0 0 0 0 0 0 1 0 0 1 1 0 0 | 3 1 1 0 0 1 0 0 0 0 1 0 1 0 0 | "
    "2 0 0 1 0 0 0 0"
)
_UNSEEN = -1


class TokenRecycling(HistoryDrafter):
    """A fixed tree of what the target last predicted after each token (Luo et al., 2024)."""

    name = "token-recycling"
    learns = True
    reads = ("vocab_size",)

    def __init__(self, vocab_size: int, shape: str = _SHAPE) -> None:
        self._successors = np.full((vocab_size, TOP_K), _UNSEEN, np.int32)
        self._shape = shape

    def record(self, tokens: Sequence[int], predictions: Predictions) -> None:
        """Of several rows with one token, the last wins."""
        self._successors[list(tokens)] = predictions.ids

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        self.record(tree.tokens, predictions)

    def draft(self, budget: int) -> Tree:
        tree, rows = Tree(self.history[-1:], [-1]), {0: 0}
        for node, parent, rank in fixed_nodes(self._shape, budget):
            if parent in rows:
                token = int(self._successors[tree.tokens[rows[parent]], rank])
                if token != _UNSEEN:
                    rows[node] = len(tree)
                    tree.tokens.append(token)
                    tree.parents.append(rows[parent])
        return tree
