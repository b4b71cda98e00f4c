"""Keys and values of earlier requests, kept beside the backend's own cache."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import KV_BLOCK_TOKENS, Backend
from edgespec.decoding.caller import Caller
from edgespec.decoding.joint_cache import JointCache
from edgespec.decoding.snapshots import LEAST_SAVED_ROWS, LEAST_SNAPSHOTS, Snapshot, Snapshots
from edgespec.device.host import available_memory, require_memory

_Memory = NDArray[np.uint8]
# What an interrupted answer leaves to the rest of the machine.
_SPARE_BYTES = 256_000_000


@dataclass(eq=False)
class _Block:
    """Only a full one has children."""

    tokens: list[int]
    owner: str | None
    parent: _Block | None
    memory: _Memory
    #: Of a warm prompt, which is the operator's text and serves every caller.
    is_shared: bool = False
    children: list[_Block] = field(default_factory=list)


class PrefixCache:
    """A trie of KV blocks, so that one caller's texts share what they start with.

    Its memory is taken at the start, and the least recently used KV block goes first, whoever
    owns it. Blocks that are held under a key stay until it is released, and may take more memory.
    A copy is exact, so reuse never changes an answer. A recurrent model also needs a snapshot of
    its state, and these get up to half of the memory.
    """

    def __init__(self, backend: Backend | JointCache, limit_bytes: int) -> None:
        self._backend = backend
        size = backend.kv_block_bytes() if limit_bytes else 0
        state = backend.snapshot_bytes()
        # Each needs a KV block that reaches it.
        more_snapshots = limit_bytes // (2 * max(state, size)) if state else 0
        self._snapshots = Snapshots(backend, LEAST_SNAPSHOTS + more_snapshots) if state else None
        self._capacity = (limit_bytes - more_snapshots * state) // size if size else 0
        self.bytes = self._capacity * size + more_snapshots * state
        # Only where it is cheap, since a template that drops old reasoning never comes back there.
        self._snapshots_answers = state <= size
        #: How far the last `switch` would have got with a snapshot at every token.
        self.reach = 0
        # Not zeros, whose pages would be taken only when they are written.
        self._free = [np.ones(size, np.uint8) for _ in range(self._capacity)]
        self._root = _Block([], None, None, np.empty(0, np.uint8))
        #: Children come before their parents, so the first is always a leaf.
        self._by_age: OrderedDict[_Block, None] = OrderedDict()
        self._holds: dict[Hashable, list[_Block]] = {}

    def clear(self) -> None:
        """All but what is held."""
        while self._evict(()):
            pass
        if self._snapshots:
            self._snapshots.clear()

    def close(self) -> None:
        """Gives all its memory back."""
        self._root.children, self._free, self._snapshots = [], [], None
        self._by_age.clear()
        self._holds.clear()
        self._capacity = self.bytes = 0

    def take_snapshot(self, held: list[int], holder: str | None) -> None:
        """Of a recurrent model, where a later text is likely to part from this one."""
        assert self._snapshots
        self._snapshots.take(held, holder)

    def switch(
        self,
        held: list[int],
        holder: str | None,
        wanted: list[int],
        caller: Caller,
        *,
        interrupted: Hashable = None,
        resumed: Hashable = None,
    ) -> int:
        """The backend has `holder`'s `held`. Leaves it with what `caller` may reuse for `wanted`.

        Returns that length. What the backend loses is saved first: whole, and held under the key
        `interrupted`, if there is one. What is held under `resumed` comes back, and is released.
        """
        # After an interrupt it may have more, and a recurrent model then loses all.
        held = held[: self._backend.rewind(len(held))]
        if path := self._holds.get(resumed):
            lengths = itertools.accumulate(len(block.tokens) for block in path)
            length, ends = 0, dict(zip(path, lengths, strict=True))
        elif interrupted is not None and interrupted is resumed:
            length, ends, interrupted = len(held), {}, None
        else:
            length = caller.reusable(held, wanted) if holder == caller.name else 0
            ends = self._path(wanted, caller)
        self._touch(list(ends))
        if interrupted is not None:
            self._holds[interrupted] = self._save(held, holder, ends, self._reused_or_new)
        elif length < len(held):
            self._save(held, holder, ends, self._reused)
        self.reach = max([length, *ends.values()])
        if snapshots := self._snapshots:
            snapshot = snapshots.longest(wanted[: self.reach], caller)
            if interrupted is not None and _has_room_for(self._backend.snapshot_bytes()):
                snapshots.hold(interrupted, held, holder, is_shared=False)
            elif self._snapshots_answers and len(held) >= length + LEAST_SAVED_ROWS:
                snapshots.take(held, holder, spared=snapshot)
            reached = self._go_to(snapshot, length, len(held), ends)
        else:
            self._backend.rewind(length)
            self._restore_blocks(ends, length, reached := self.reach)
        self.release(resumed)
        return reached

    def _go_to(
        self, snapshot: Snapshot | None, length: int, held: int, ends: dict[_Block, int]
    ) -> int:
        """The backend has `held` tokens, of which `length` are wanted."""
        if snapshot is None or len(snapshot.tokens) <= length == held:
            return self._backend.rewind(length)
        self._restore_blocks(ends, length, len(snapshot.tokens))
        self._backend.restore_snapshot(len(snapshot.tokens), snapshot.memory)
        return len(snapshot.tokens)

    def _restore_blocks(self, ends: dict[_Block, int], length: int, enough: int) -> None:
        for block, end in ends.items():
            if end > length < enough:
                self._backend.restore_kv_block(end, block.memory)
                length = end

    def pin(self, key: Hashable, held: list[int]) -> None:
        """Holds what the backend has for every caller, in memory of its own."""
        size = self._backend.kv_block_bytes()

        def new(_: Collection[_Block]) -> _Memory:
            require_memory(size, "Warm prompts", "shorten them")
            return np.empty(size, np.uint8)

        self._holds[key] = self._save(held, None, (), new, is_shared=True)
        if self._snapshots:
            require_memory(self._backend.snapshot_bytes(), "Warm prompts", "name fewer")
            self._snapshots.hold(key, held, None, is_shared=True)

    def release(self, key: Hashable) -> None:
        """Its blocks become ordinary ones, and memory beyond the limit is given back."""
        if self._snapshots:
            self._snapshots.release(key)
        if self._holds.pop(key, None):
            limit = self._capacity + sum(block.is_shared for block in self._held())
            while len(self._by_age) + len(self._free) > limit and (self._free or self._evict(())):
                self._free.pop()

    def _path(self, tokens: list[int], caller: Caller) -> dict[_Block, int]:
        """The blocks with the longest reusable start of `tokens`, and where the use of each ends.

        A match that may not be reused counts for nothing, or evictions would give it away.
        """
        ends, block = {}, self._root
        for start in range(0, len(tokens), KV_BLOCK_TOKENS):
            # With the tokens that show whether a message ends there.
            piece = tokens[start : start + KV_BLOCK_TOKENS + 1]
            own = [c for c in block.children if c.is_shared or c.owner == caller.name]
            lengths = [_reusable(child, piece, caller) for child in own]
            if not any(lengths):
                break
            block = own[lengths.index(max(lengths))]
            ends[block] = start + max(lengths)
            if max(lengths) < KV_BLOCK_TOKENS:
                break
        return ends

    def _save(
        self,
        tokens: list[int],
        owner: str | None,
        spared: Collection[_Block],
        take_memory: Callable[[Collection[_Block]], _Memory | None],
        *,
        is_shared: bool = False,
    ) -> list[_Block]:
        path: list[_Block] = []
        parent = self._root
        for index, start in enumerate(range(0, len(tokens), KV_BLOCK_TOKENS)):
            piece = tokens[start : start + KV_BLOCK_TOKENS]
            own = (
                c for c in parent.children if c.is_shared or (c.owner == owner and not is_shared)
            )
            # A longer KV block does not stand in: that would show that it starts with this piece.
            block = next((child for child in own if child.tokens == piece), None)
            if block is None:
                if (memory := take_memory([*spared, *path])) is None:
                    break
                self._backend.save_kv_block(index, memory)
                block = _Block(piece, owner, parent, memory, is_shared)
                parent.children.append(block)
            path.append(parent := block)
            self._touch(path)
        return path

    def _reused(self, spared: Collection[_Block]) -> _Memory | None:
        return self._free.pop() if self._free or self._evict(spared) else None

    def _reused_or_new(self, spared: Collection[_Block]) -> _Memory | None:
        """When memory is short, computing the rest again is the smaller harm."""
        memory, size = self._reused(spared), self._backend.kv_block_bytes()
        if memory is None and _has_room_for(size):
            return np.empty(size, np.uint8)
        return memory

    def _evict(self, spared: Collection[_Block]) -> bool:
        kept = {*spared, *self._held()}
        if oldest := next((block for block in self._by_age if block not in kept), None):
            assert oldest.parent is not None
            oldest.parent.children.remove(oldest)
            del self._by_age[oldest]
            self._free.append(oldest.memory)
        return oldest is not None

    def _held(self) -> set[_Block]:
        return {block for path in self._holds.values() for block in path}

    def _touch(self, path: list[_Block]) -> None:
        for block in reversed(path):
            self._by_age[block] = None
            self._by_age.move_to_end(block)


def _has_room_for(size: int) -> bool:
    return available_memory() > _SPARE_BYTES + size


def _reusable(block: _Block, piece: list[int], caller: Caller) -> int:
    # A warm prompt counts as a whole message, also where the template joins it to the user's.
    is_whole = block.is_shared and piece[: len(block.tokens)] == block.tokens
    return len(block.tokens) if is_whole else caller.reusable(block.tokens, piece)
