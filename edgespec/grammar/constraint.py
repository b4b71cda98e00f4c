"""A grammar's state along one answer."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import SchemaError, first_line
from edgespec.tree import Tree


class Constraint:
    """Its state depends on the tokens so far, and not on how steps grouped them."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._matcher, self.vocab_size = matcher, vocab_size
        #: The tokens that must come next.
        self.forced: list[int] = matcher.compute_ff_tokens()
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing but the end of the text can follow."""
        return bool(self._matcher.is_stopped())

    def copy(self) -> Constraint:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def allowed(self) -> NDArray[np.bool_]:
        return np.unpackbits(self._bits(), count=self.vocab_size, bitorder="little").view(np.bool_)

    def masks_along(self, tree: Tree) -> list[NDArray[np.uint8] | None]:
        """For each row of a tree whose root was added last, a bit per token that may follow.

        None for a row that is forbidden or ends the answer. Rows are tried on copies, because
        llguidance keeps its last mask across a rollback.
        """
        states: dict[int, Constraint] = {0: self}
        masks: list[NDArray[np.uint8] | None] = [self._mask(), *[None] * (len(tree) - 1)]
        for row in range(1, len(tree)):
            token, above = tree.tokens[row], masks[tree.parents[row]]
            if above is None or not above[token // 8] >> token % 8 & 1:
                continue
            state = states[row] = states[tree.parents[row]].copy()
            # If the answer gets there, it meets the same error itself.
            with contextlib.suppress(SchemaError):
                state.add(token)
                masks[row] = None if state.is_complete else state._mask()
        return masks

    def _mask(self) -> NDArray[np.uint8]:
        if not self.forced:
            return self._bits()
        mask = np.zeros(-(-self.vocab_size // 8), np.uint8)
        mask[self.forced[0] // 8] = 1 << self.forced[0] % 8
        return mask

    def _bits(self) -> NDArray[np.uint8]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return bits[: -(-self.vocab_size // 8)]

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.forced = self.forced[1:] or self._matcher.compute_ff_tokens()
        self._check()

    def forced_after(self, tokens: Sequence[int]) -> list[int] | None:
        """What would have to follow; or None if `tokens` may not come, or would end the answer."""
        matcher = self._matcher
        taken = matcher.try_consume_tokens(list(tokens))
        goes_on = taken == len(tokens) and not matcher.is_stopped()
        forced: list[int] | None = matcher.compute_ff_tokens() if goes_on else None
        matcher.rollback(taken)
        self._check()
        return forced

    def _check(self) -> None:
        if self._matcher.is_error():
            # The reason why a pattern is bad comes some lines below the pattern.
            error = self._matcher.get_error()
            why = re.search("^error: (.*)", error, re.MULTILINE)
            reason = f"a pattern is bad: {first_line(why[1])}" if why else first_line(error)
            raise SchemaError(f"The schema cannot be enforced ({reason}); simplify it.")
