"""What drafters and backends pass to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_TREE_ROWS = 64
MAX_CHUNK_ROWS = 512
TOP_K = 8
#: The buffer of hidden states has rows for a target's chunk and tree, and for a head's own.
#: From this one on, it holds what the host gives to the target's step.
FIRST_GIVEN_ROW = 768
STATE_ROWS = FIRST_GIVEN_ROW + MAX_CHUNK_ROWS


@dataclass(frozen=True)
class Tree:
    """Row 0 is the root: the newest token, not yet in the KV cache. Parents precede children."""

    tokens: list[int]
    parents: list[int]
    #: Each row's chance of being accepted, if the drafter knows it. They must not rise.
    chances: list[float] | None = None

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

    def children(self, parent: int) -> list[int]:
        """Their tokens."""
        return [token for token, p in zip(self.tokens, self.parents, strict=True) if p == parent]

    def first(self, rows: int) -> Tree:
        return Tree(self.tokens[:rows], self.parents[:rows], self.chances and self.chances[:rows])

    def path_to(self, row: int) -> list[int]:
        """The rows from the root down to `row`."""
        path = [row]
        while path[-1] != 0:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def depths(self) -> list[int]:
        depths = [0] * len(self)
        for row in range(1, len(self)):
            depths[row] = depths[self.parents[row]] + 1
        return depths

    def cut_to(self, levels: int) -> Tree:
        """The tree without the rows whose path is longer than `levels`."""
        if len(self) <= levels:
            return self
        kept = [row for row, depth in enumerate(self.depths()) if depth < levels]
        new_row = {-1: -1} | {row: index for index, row in enumerate(kept)}
        return Tree(
            [self.tokens[row] for row in kept],
            [new_row[self.parents[row]] for row in kept],
            self.chances and [self.chances[row] for row in kept],
        )


@dataclass(frozen=True)
class Predictions:
    """The likeliest next tokens of each row, best first: two arrays of [rows, TOP_K].

    The probabilities are NaN for a row with a logit that is not finite.
    """

    ids: NDArray[np.int32]
    probabilities: NDArray[np.float32]

    def rows(self, start: int, stop: int) -> Predictions:
        return Predictions(self.ids[start:stop], self.probabilities[start:stop])


@dataclass(frozen=True)
class StateRows:
    """Where a step meets the buffer of hidden states, which all programs on a device share."""

    #: For each row of the step, the one that `Input` reads, or -1. Empty is -1 for all.
    sources: Sequence[int] = ()
    #: `Tap` writes row r of the step to row `destination + r`. None writes nothing.
    destination: int | None = None
    #: The step is a chain of one image's rows, up to its last, which may then see each other.
    is_image: bool = False


NO_STATES = StateRows()


def common_length(a: list[int], b: list[int]) -> int:
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next(index for index in range(shorter) if a[index] != b[index])
