"""The cache's length and the last step's rows, for backends whose device cannot check them."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, STATE_ROWS, StateRows

Form = TypeVar("Form")
Cache = TypeVar("Cache")

_CHAIN_LOGIT_ROWS = 16
_MISFIT = "a lent cache does not fit"
_OUTSIDE_STATES = "a row lies outside the hidden states"


class LoanError(ValueError):
    """A program does not fit the caches or the hidden states that it borrows."""


class Cursor:
    """Raises ValueError for the same mistakes, in the same words, as the native CPU model."""

    def __init__(
        self,
        context: int,
        embedded_ids: int,
        *,
        has_head: bool,
        is_bidirectional: bool,
        lenders: "Sequence[Cursor]",
        is_recurrent: bool = False,
    ) -> None:
        """With `lenders`, whose caches it uses, it has their length and cannot change it."""
        for lender in lenders:
            lender.check_owns_cache()
            if lender._context != context:
                raise LoanError(_MISFIT)
        self.length: int = lenders[0].length if lenders else 0
        self._context: int = context
        self._embedded_ids, self._lenders = embedded_ids, lenders
        self._has_head, self._is_bidirectional = has_head, is_bidirectional
        self._is_recurrent, self._has_state = is_recurrent, True
        self._keeps_all_or_none = False
        self._parents: Sequence[int] = ()
        self._with_logits = range(0)

    def begin(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        states: StateRows,
    ) -> list[int] | None:
        """Returns a bit mask per row, of itself and its ancestors; or None for a chain."""
        rows = len(tokens)
        self._end_at(self._lenders[0].length if self._lenders else self.length)
        self._check_has_state()
        if len(states.sources) not in (0, rows):
            raise ValueError("every row needs one hidden state")
        if parents is not None and len(parents) != rows:
            raise ValueError("every row needs one parent")
        if not 1 <= rows <= (MAX_CHUNK_ROWS if parents is None else MAX_TREE_ROWS):
            raise ValueError("a step takes a tree of 1 to 64 rows or a chain of 1 to 512")
        if not 0 <= first_logit_row <= rows:
            raise ValueError("logits are asked of a missing row")
        if not self._has_head and first_logit_row < rows:
            raise ValueError("logits are asked of a plan without a Head")
        if min(tokens) < 0 or max(tokens) >= self._embedded_ids:
            raise ValueError("a token id is outside the vocabulary")
        if len(states.sources) and (min(states.sources) < -1 or max(states.sources) >= STATE_ROWS):
            raise ValueError(_OUTSIDE_STATES)
        if states.destination is not None:
            check_state_rows(states.destination, rows)
        if any(lender.length != self.length for lender in self._lenders):
            raise ValueError("the lent caches differ in length")
        masks = None if parents is None else _ancestor_masks(parents)
        levels = rows if masks is None else max(mask.bit_count() for mask in masks)
        if self.length + levels > self._context:
            raise ValueError("a row lies beyond the context")
        if states.is_image and parents is not None:
            raise ValueError("an image's rows are a chain")
        if self._is_bidirectional and not levels == rows <= MAX_TREE_ROWS:
            raise ValueError("bidirectional attention takes a chain of up to 64 rows")
        self._parents = range(-1, rows - 1) if parents is None else tuple(parents)
        self._keeps_all_or_none = self._is_recurrent and parents is None
        kept = rows if rows <= MAX_TREE_ROWS else _CHAIN_LOGIT_ROWS
        self._with_logits = range(max(first_logit_row, rows - kept), rows)
        return None if levels == rows else masks

    def keep(self, path: Sequence[int]) -> None:
        self.check_owns_cache()
        for parent, row in zip([-1, *path], path, strict=False):
            if not 0 <= row < len(self._parents) or self._parents[row] != parent:
                raise ValueError("the path is not one of the last step")
        if self._keeps_all_or_none and 0 < len(path) < len(self._parents):
            raise ValueError("a recurrent model keeps all of a chain or none")
        self._end_at(self.length + len(path))

    def rewind(self, length: int) -> int:
        """Returns the length reached. At 0, a recurrent state must be made zero."""
        self.check_owns_cache()
        if not 0 <= length <= self.length:
            raise ValueError("the cache cannot be rewound to a greater length")
        is_lost = self._is_recurrent and (length < self.length or not self._has_state)
        self._end_at(0 if is_lost else length)
        self._has_state = True
        return self.length

    def save_snapshot(self) -> None:
        self._check_has_state()
        self._end_at(self.length)

    def restore_snapshot(self, length: int) -> None:
        self.check_owns_cache()
        if not 0 <= length <= self.length:
            raise ValueError("the cache does not reach that snapshot")
        self._end_at(length)
        self._has_state = True

    def _check_has_state(self) -> None:
        if not self._has_state:
            raise ValueError("the recurrent state has not been restored")

    def check_owns_cache(self) -> None:
        if self._lenders:
            raise LoanError("the cache is another model's")

    def check_reaches(self, kv_block: int) -> None:
        self.check_owns_cache()
        if not 0 <= kv_block * KV_BLOCK_TOKENS < self.length:
            raise ValueError("the cache does not reach that KV block")

    def restore(self, length: int) -> int:
        """Returns the KV block."""
        self.check_owns_cache()
        kv_block = (length - 1) // KV_BLOCK_TOKENS
        if not 1 <= length <= self._context or kv_block * KV_BLOCK_TOKENS > self.length:
            raise ValueError("the cache does not reach that KV block")
        self._end_at(length)
        self._has_state = not self._is_recurrent
        return kv_block

    def drop_logits(self) -> None:
        self._with_logits = range(0)

    def check_has_logits(self, row: int) -> None:
        if row not in self._with_logits:
            raise ValueError("the last step has no logits for that row")

    def _end_at(self, length: int) -> None:
        self.length, self._parents, self._with_logits = length, (), range(0)


def lent_caches(
    offers: Sequence[tuple[Sequence[tuple[Form, Cache]], int]], needed: Sequence[Form]
) -> list[Cache]:
    """An offer is a lender's caches, each after its form, and how many of them it lends."""
    lent = [each for caches, count in offers for each in caches[:count]][: len(needed)]
    exist = all(0 <= count <= len(caches) for caches, count in offers)
    if not exist or [form for form, _ in lent] != list(needed):
        raise LoanError(_MISFIT)
    return [cache for _, cache in lent]


def check_state_columns(needed: int, width: int) -> None:
    if needed > width:
        raise LoanError("a column lies outside the hidden states")


def check_state_rows(start: int, count: int) -> None:
    if not 0 <= start <= start + count <= STATE_ROWS:
        raise ValueError(_OUTSIDE_STATES)


def check_new_states(start: int, rows: NDArray[np.float32], width: int) -> None:
    shape = (len(rows), width)
    if rows.dtype != np.float32 or rows.shape != shape or not rows.flags.c_contiguous:
        raise ValueError(f"expected a contiguous float32 array of shape {shape}")
    check_state_rows(start, len(rows))


def _ancestor_masks(parents: Sequence[int]) -> list[int]:
    masks: list[int] = []
    for row, parent in enumerate(parents):
        if not (0 <= parent < row or (row, parent) == (0, -1)):
            raise ValueError("a tree has one root, and parents come before their children")
        masks.append(1 << row | (masks[parent] if row else 0))
    return masks
