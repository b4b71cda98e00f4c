"""The cache's length and the last step's rows, for backends whose device cannot check them."""

from collections.abc import Sequence

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS

_CHAIN_LOGIT_ROWS = 16


class Cursor:
    """Raises ValueError for the same mistakes, in the same words, as the native CPU model."""

    def __init__(self, context: int, vocab_size: int) -> None:
        self.length = 0
        self._context, self._vocab_size = context, vocab_size
        self._parents: Sequence[int] = ()
        self._with_logits = range(0)

    def begin(
        self, tokens: Sequence[int], parents: Sequence[int] | None, first_logit_row: int
    ) -> list[int] | None:
        """Returns a bit mask per row, of itself and its ancestors; or None for a chain."""
        rows = len(tokens)
        self.rewind(self.length)
        if parents is not None and len(parents) != rows:
            raise ValueError("every row needs one parent")
        if not 1 <= rows <= (MAX_CHUNK_ROWS if parents is None else MAX_TREE_ROWS):
            raise ValueError("a step takes a tree of 1 to 64 rows or a chain of 1 to 512")
        if not 0 <= first_logit_row <= rows:
            raise ValueError("logits are asked of a missing row")
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise ValueError("a token id is outside the vocabulary")
        masks = None if parents is None else _ancestor_masks(parents)
        levels = rows if masks is None else max(mask.bit_count() for mask in masks)
        if self.length + levels > self._context:
            raise ValueError("a row lies beyond the context")
        self._parents = range(-1, rows - 1) if parents is None else tuple(parents)
        kept = rows if rows <= MAX_TREE_ROWS else _CHAIN_LOGIT_ROWS
        self._with_logits = range(max(first_logit_row, rows - kept), rows)
        return None if levels == rows else masks

    def keep(self, path: Sequence[int]) -> None:
        for parent, row in zip([-1, *path], path, strict=False):
            if not 0 <= row < len(self._parents) or self._parents[row] != parent:
                raise ValueError("the path is not one of the last step")
        self.rewind(self.length)
        self.length += len(path)

    def rewind(self, length: int) -> None:
        if not 0 <= length <= self.length:
            raise ValueError("the cache cannot be rewound to a greater length")
        self.length, self._parents, self._with_logits = length, (), range(0)

    def check_reaches(self, kv_block: int) -> None:
        if not 0 <= kv_block * KV_BLOCK_TOKENS < self.length:
            raise ValueError("the cache does not reach that KV block")

    def restore(self, length: int) -> int:
        """Returns the KV block."""
        kv_block = (length - 1) // KV_BLOCK_TOKENS
        if not 1 <= length <= self._context or kv_block * KV_BLOCK_TOKENS > self.length:
            raise ValueError("the cache does not reach that KV block")
        self.length = length
        self.rewind(length)
        return kv_block

    def drop_logits(self) -> None:
        self._with_logits = range(0)

    def check_has_logits(self, row: int) -> None:
        if row not in self._with_logits:
            raise ValueError("the last step has no logits for that row")


def _ancestor_masks(parents: Sequence[int]) -> list[int]:
    masks: list[int] = []
    for row, parent in enumerate(parents):
        if not (0 <= parent < row or (row, parent) == (0, -1)):
            raise ValueError("a tree has one root, and parents come before their children")
        masks.append(1 << row | (masks[parent] if row else 0))
    return masks
