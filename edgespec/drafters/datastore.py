"""A read-only corpus with a suffix array."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

#: Ends each document. No token equals it, so no match crosses it.
SEPARATOR = -1


@dataclass(frozen=True)
class Range:
    """The suffixes start ... stop - 1, whose first `length` tokens are the same."""

    start: int
    stop: int
    length: int

    @property
    def count(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Datastore:
    tokens: NDArray[np.int32]
    suffixes: NDArray[np.int32]

    @staticmethod
    def of(documents: Iterable[Sequence[int]]) -> "Datastore":
        tokens = np.concatenate(
            [np.array([*document, SEPARATOR], np.int32) for document in documents]
        )
        return Datastore(tokens, _suffix_array(tokens))

    def find(self, pattern: Sequence[int]) -> Range:
        wanted, length = list(pattern), len(pattern)
        # Memory views give plain integers, several times faster than an array does.
        tokens, suffixes = self.tokens.data, self.suffixes.data

        def prefix(start: int) -> list[int]:
            return tokens[start : start + length].tolist()

        start = bisect.bisect_left(suffixes, wanted, key=prefix)
        return Range(start, bisect.bisect_right(suffixes, wanted, start, key=prefix), length)

    def longest_suffix(self, history: Sequence[int], longest: int) -> Range:
        """Of length 0 if not even the last token occurs."""
        lengths = range(1, min(longest, len(history)) + 1)
        length = bisect.bisect_left(lengths, True, key=lambda n: not self.find(history[-n:]).count)
        return self.find(history[-length:]) if length else Range(0, 0, 0)

    def continuations(self, found: Range, most: int) -> list[tuple[int, Range]]:
        """The commonest next tokens."""
        # A match holds no separator, and the corpus ends with one, so each has a next token.
        following = self.tokens.take(
            self.suffixes[found.start : found.stop] + found.length, mode="clip"
        )
        starts = [0, *(np.flatnonzero(following[1:] != following[:-1]) + 1).tolist()]
        runs = [
            (
                int(following[start]),
                Range(found.start + start, found.start + stop, found.length + 1),
            )
            for start, stop in zip(starts, [*starts[1:], found.count], strict=True)
            if stop > start and following[start] != SEPARATOR
        ]
        return sorted(runs, key=lambda run: -run[1].count)[:most]

    def after_first(self, found: Range, most: int) -> list[int]:
        """What follows the earliest occurrence, within its document."""
        start = int(self.suffixes[found.start : found.stop].min()) + found.length
        following: list[int] = [*self.tokens[start : start + most].tolist(), SEPARATOR]
        return following[: following.index(SEPARATOR)]


def _suffix_array(tokens: NDArray[np.int32]) -> NDArray[np.int32]:
    """By prefix doubling: each round sorts by twice as many tokens as the one before."""
    _, ranks = np.unique(tokens, return_inverse=True)
    reach = 1
    while ranks.max() + 1 < len(tokens):
        later = np.zeros(len(tokens), np.int64)
        later[:-reach] = ranks[reach:] + 1
        _, ranks = np.unique(
            ranks.astype(np.int64) * (len(tokens) + 1) + later, return_inverse=True
        )
        reach *= 2
    return np.argsort(ranks).astype(np.int32)
