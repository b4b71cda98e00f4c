"""What drafters and backends pass to each other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_TREE_ROWS = 64
MAX_CHUNK_ROWS = 512
TOP_K = 8


@dataclass(frozen=True)
class Tree:
    """Row 0 is the root: the newest token, not yet in the KV cache. Parents precede children."""

    tokens: list[int]
    parents: list[int]

    @staticmethod
    def chain(tokens: list[int]) -> Tree:
        return Tree(tokens, list(range(-1, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int | None:
        for row in range(parent + 1, len(self.tokens)):
            if self.tokens[row] == token and self.parents[row] == parent:
                return row
        return None

    def path_to(self, row: int) -> list[int]:
        """The rows from the root down to `row`."""
        path = [row]
        while path[-1] != 0:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def cut_to(self, levels: int) -> Tree:
        """The tree without the rows whose path is longer than `levels`."""
        if len(self) <= levels:
            return self
        kept = [row for row in range(len(self)) if len(self.path_to(row)) <= levels]
        new_row = {-1: -1} | {row: index for index, row in enumerate(kept)}
        return Tree([self.tokens[r] for r in kept], [new_row[self.parents[r]] for r in kept])


@dataclass(frozen=True)
class Predictions:
    """The likeliest next tokens of each row, best first: two arrays of [rows, TOP_K].

    The probabilities are NaN for a row with a logit that is not finite.
    """

    ids: NDArray[np.int32]
    probabilities: NDArray[np.float32]
