"""Whose request it is, and so what it may reuse of earlier ones."""

from collections.abc import Collection
from dataclasses import dataclass

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.tree import common_length

#: Ends the name of a caller who should not take a remembered caller's drafter.
PASSING = "\0passing"


@dataclass(frozen=True)
class Caller:
    #: None is the program that owns the model, which has nothing to hide from itself.
    name: str | None = None
    #: The control tokens between messages, which no message's text can hold.
    borders: Collection[int] = ()

    @property
    def is_passing(self) -> bool:
        return self.name is not None and self.name.endswith(PASSING)

    def reusable(self, known: list[int], wanted: list[int]) -> int:
        """How much of `known` may stand for the start of `wanted`. Both begin at a KV block.

        Several people may be behind one name. So reuse ends only after a whole message or KV block:
        any finer, it would tell them token by token whether a guess at another's text is right.
        """
        common = common_length(known, wanted)
        if self.name is None:
            return common
        # The cache never has an answer's closing token, nor the last one of an answer that was cut.
        if common == len(known) and any(t in self.borders for t in wanted[common : common + 2]):
            return common
        whole = common - common % KV_BLOCK_TOKENS
        return next((n for n in range(common, whole, -1) if wanted[n - 1] in self.borders), whole)


OWNER = Caller()
