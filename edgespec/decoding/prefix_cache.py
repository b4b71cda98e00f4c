"""Keys and values of earlier requests, kept beside the backend's own cache."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import KV_BLOCK_TOKENS, Backend
from edgespec.decoding.caller import Caller
from edgespec.decoding.joint_cache import JointCache


@dataclass(eq=False)
class _Block:
    """Only a full one has children."""

    tokens: list[int]
    owner: str | None
    parent: _Block | None
    memory: NDArray[np.uint8]
    children: list[_Block] = field(default_factory=list)


class PrefixCache:
    """A trie of KV blocks, so that one caller's texts share what they start with.

    All its memory is taken at the start, and the least recently used KV block goes first, whoever
    owns it. A copy is exact, so reuse never changes an answer.
    """

    def __init__(self, backend: Backend | JointCache, limit_bytes: int) -> None:
        self._backend = backend
        size = backend.kv_block_bytes() if limit_bytes else 0
        # Not zeros, whose pages would be taken only when they are written.
        self._memory = np.ones((limit_bytes // size if size else 0, size), np.uint8)
        self.clear()

    @property
    def bytes(self) -> int:
        return self._memory.nbytes

    def clear(self) -> None:
        self._root = _Block([], None, None, np.empty(0, np.uint8))
        self._free = list(self._memory)
        #: Children come before their parents, so the first is always a leaf.
        self._by_age: OrderedDict[_Block, None] = OrderedDict()

    def switch(self, held: list[int], holder: str | None, wanted: list[int], caller: Caller) -> int:
        """The backend has `holder`'s `held`. Leaves it with what `caller` may reuse for `wanted`.

        Returns that length. What the backend loses is saved first.
        """
        length = caller.reusable(held, wanted) if holder == caller.name else 0
        ends = self._path(wanted, caller)
        self._touch(list(ends))
        if length < len(held):
            self._save(held, holder, spared=list(ends))
        self._backend.rewind(length)
        for block, end in ends.items():
            if end > length:
                self._backend.restore_kv_block(end, block.memory)
                length = end
        return length

    def _path(self, tokens: list[int], caller: Caller) -> dict[_Block, int]:
        """The blocks with the longest reusable start of `tokens`, and where the use of each ends.

        A match that may not be reused counts for nothing, or evictions would give it away.
        """
        ends, block = {}, self._root
        for start in range(0, len(tokens), KV_BLOCK_TOKENS):
            # With the tokens that show whether a message ends there.
            piece = tokens[start : start + KV_BLOCK_TOKENS + 1]
            own = [child for child in block.children if child.owner == caller.name]
            lengths = [caller.reusable(child.tokens, piece) for child in own]
            if not any(lengths):
                break
            block = own[lengths.index(max(lengths))]
            ends[block] = start + max(lengths)
            if max(lengths) < KV_BLOCK_TOKENS:
                break
        return ends

    def _save(self, tokens: list[int], owner: str | None, spared: list[_Block]) -> None:
        path: list[_Block] = []
        parent = self._root
        for index, start in enumerate(range(0, len(tokens), KV_BLOCK_TOKENS)):
            piece = tokens[start : start + KV_BLOCK_TOKENS]
            # A longer KV block does not stand in: that would show that it starts with this piece.
            block = next(
                (c for c in parent.children if (c.owner, c.tokens) == (owner, piece)), None
            )
            if block is None:
                if not self._make_room({*spared, *path}):
                    break
                self._backend.save_kv_block(index, self._free[-1])
                block = _Block(piece, owner, parent, self._free.pop())
                parent.children.append(block)
            path.append(parent := block)
            self._touch(path)

    def _make_room(self, spared: set[_Block]) -> bool:
        if not self._free and (oldest := next((s for s in self._by_age if s not in spared), None)):
            assert oldest.parent is not None
            oldest.parent.children.remove(oldest)
            del self._by_age[oldest]
            self._free.append(oldest.memory)
        return bool(self._free)

    def _touch(self, path: list[_Block]) -> None:
        for block in reversed(path):
            self._by_age[block] = None
            self._by_age.move_to_end(block)
