"""How often a draft head's guesses are the target's best token."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.heads.base import DraftHead

#: Tokens, and how many of them are the prompt, which is not scored.
Text = tuple[Sequence[int], int]

_STANDARD_ERRORS = 2
_RECURSIVE = ("eagle3", "mtp", "assistant")


@dataclass(frozen=True)
class Agreement:
    #: For each scored token, whether the first guess was right.
    first: NDArray[np.bool_]
    #: The same for a guess that reads what the first does not: a recursive head's at depth 2, or
    #: that of CATS's verifier. None for other methods.
    second: NDArray[np.bool_] | None
    #: What always guessing the target's commonest token would reach.
    chance: float

    @property
    def share(self) -> float:
        return float(self.first.sum() / max(len(self.first), 1))

    @property
    def is_near_chance(self) -> bool:
        error = math.sqrt(self.chance * (1 - self.chance) / max(len(self.first), 1))
        return self.share <= self.chance + _STANDARD_ERRORS * error

    def beats(self, other: "Agreement") -> bool:
        """By more than luck would, on the same texts."""
        gains = self.first.astype(int) - other.first
        if self.second is not None and other.second is not None:
            gains += self.second.astype(int) - other.second
        return bool(gains.sum() > _STANDARD_ERRORS * np.linalg.norm(gains))

    def __str__(self) -> str:
        count = len(self.first)
        second = (
            ""
            if self.second is None
            else f", its second on {self.second.sum() / max(count, 1):.1%}"
        )
        return f"{self.share:.1%} of {count} tokens{second}"


def measure_agreement(target: Backend, head: DraftHead, texts: Iterable[Text]) -> Agreement:
    """Empties the caches."""
    rows = [row for text in texts for row in _guesses(target, head, *text)]
    target.rewind(0)
    head.restart(0)
    best, first, second = np.array(rows, int).reshape(-1, 3).T
    commonest = max(Counter(best.tolist()).values(), default=0)
    has_second = head.method in (*_RECURSIVE, "cats")
    return Agreement(
        first == best, second == best if has_second else None, commonest / max(len(best), 1)
    )


def _guesses(
    target: Backend, head: DraftHead, tokens: Sequence[int], prompt_tokens: int
) -> Iterator[tuple[int, int, int]]:
    """For each scored token the target's best, and both of the head's guesses for it, or -1."""
    target.rewind(0)
    head.restart(0)
    end, start, from_before = min(len(tokens), target.context) - 1, 0, -1
    while start < end:
        count = min(max(min(prompt_tokens, end) - start, 1), target.prefill_rows)
        levels = head.levels(start + 1) if start >= prompt_tokens else 0
        first, second, from_before = -1, from_before, -1
        if levels:
            first = head.guess([-1], [tokens[start]]).ids[0, 0]
        if levels and head.method == "cats":
            second = head.second_opinion([tokens[start]]).ids[0, 0]
        if levels > 1 and head.method in _RECURSIVE:
            from_before = head.guess([0], [tokens[start + 1]]).ids[0, 0]
        best = target.prefill(tokens[start : start + count], count - 1, None, head.place(count))
        if levels:
            yield best.ids[0, 0], first, second
        target.keep(range(count))
        head.commit(range(count), tokens[start + 1 : start + count + 1])
        start += count
