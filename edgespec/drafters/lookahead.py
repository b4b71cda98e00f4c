import random
from collections.abc import Sequence

from edgespec.drafters.base import HistoryDrafter
from edgespec.drafters.growing import GrowingTree
from edgespec.tree import Predictions, Tree

_LEVELS = 4  # the n-gram's size, less one
_WINDOW = _POOL = 7


class Lookahead(HistoryDrafter):
    """Lookahead decoding (Fu et al., 2024): Jacobi iteration on a grid of guesses finds n-grams.

    The grid is a tree too: level 0 is a chain, and each column hangs from it. So a cell that
    happens to be right is accepted like any other row. Below 8 rows, no column has room.
    """

    name = "lookahead"
    least_rows = 2 * _LEVELS

    def begin(self, history: Sequence[int]) -> None:
        super().begin(history)
        self._columns = [[token] for token in random.Random(0).choices(history, k=_WINDOW)]
        self._pool: dict[int, list[list[int]]] = {}
        self._tops: list[int] = []
        self._drafted = Tree([], [])

    def draft(self, budget: int) -> Tree:
        root = self._columns[0][0] = self.history[-1]
        columns = self._columns[: min(_WINDOW, budget // (2 * _LEVELS))]
        # The n-grams come first, so that the walk prefers them to a cell with the same token.
        growing = GrowingTree(root, budget - max(0, sum(map(len, columns)) - 1))
        for ngram in reversed(self._pool.get(root, [])):
            growing.add_chain(ngram)
        tree, self._tops, base = growing.tree, [], 0

        def add(parent: int, token: int) -> int:
            tree.tokens.append(token)
            tree.parents.append(parent)
            return len(tree) - 1

        for index, column in enumerate(columns):
            row = base = add(base, column[0]) if index else 0
            for token in column[1:]:
                row = add(row, token)
            self._tops.append(row)
        self._drafted = tree
        return tree

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        if tree != self._drafted:
            return
        for column, top in zip(self._columns, self._tops, strict=False):
            column.append(int(predictions.ids[top, 0]))
            if len(column) > _LEVELS:
                key = column.pop(0)
                others = [ngram for ngram in self._pool.get(key, []) if ngram != column]
                self._pool[key] = [*others, list(column)][-_POOL:]
