"""Keys and values of earlier requests, kept beside the backend's own cache."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import ATTENTION_SPLIT, Backend
from edgespec.decoding.caller import Caller


@dataclass(eq=False)
class _Split:
    """Only a full one has children."""

    tokens: list[int]
    owner: str | None
    parent: _Split | None
    memory: NDArray[np.uint8]
    children: list[_Split] = field(default_factory=list)


class PrefixCache:
    """A trie of splits, so that one caller's texts share what they start with.

    All its memory is taken at the start, and the least recently used split goes first, whoever
    owns it. A copy is exact, so reuse never changes an answer.
    """

    def __init__(self, backend: Backend, limit_bytes: int) -> None:
        self._backend = backend
        size = backend.split_bytes() if limit_bytes else 0
        # Not zeros, whose pages would be taken only when they are written.
        self._memory = np.ones((limit_bytes // size if size else 0, size), np.uint8)
        self.clear()

    @property
    def bytes(self) -> int:
        return self._memory.nbytes

    def clear(self) -> None:
        self._root = _Split([], None, None, np.empty(0, np.uint8))
        self._free = list(self._memory)
        #: Children come before their parents, so the first is always a leaf.
        self._by_age: OrderedDict[_Split, None] = OrderedDict()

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
        for split, end in ends.items():
            if end > length:
                self._backend.restore_split(end, split.memory)
                length = end
        return length

    def _path(self, tokens: list[int], caller: Caller) -> dict[_Split, int]:
        """The splits with the longest reusable start of `tokens`, and where the use of each ends.

        A match that may not be reused counts for nothing, or evictions would give it away.
        """
        ends, split = {}, self._root
        for start in range(0, len(tokens), ATTENTION_SPLIT):
            # With the tokens that show whether a message ends there.
            piece = tokens[start : start + ATTENTION_SPLIT + 1]
            own = [child for child in split.children if child.owner == caller.name]
            lengths = [caller.reusable(child.tokens, piece) for child in own]
            if not any(lengths):
                break
            split = own[lengths.index(max(lengths))]
            ends[split] = start + max(lengths)
            if max(lengths) < ATTENTION_SPLIT:
                break
        return ends

    def _save(self, tokens: list[int], owner: str | None, spared: list[_Split]) -> None:
        path: list[_Split] = []
        parent = self._root
        for index, start in enumerate(range(0, len(tokens), ATTENTION_SPLIT)):
            piece = tokens[start : start + ATTENTION_SPLIT]
            # A longer split does not stand in: that would show that it starts with this piece.
            split = next(
                (c for c in parent.children if (c.owner, c.tokens) == (owner, piece)), None
            )
            if split is None:
                if not self._make_room({*spared, *path}):
                    break
                self._backend.save_split(index, self._free[-1])
                split = _Split(piece, owner, parent, self._free.pop())
                parent.children.append(split)
            path.append(parent := split)
            self._touch(path)

    def _make_room(self, spared: set[_Split]) -> bool:
        if not self._free and (oldest := next((s for s in self._by_age if s not in spared), None)):
            assert oldest.parent is not None
            oldest.parent.children.remove(oldest)
            del self._by_age[oldest]
            self._free.append(oldest.memory)
        return bool(self._free)

    def _touch(self, path: list[_Split]) -> None:
        for split in reversed(path):
            self._by_age[split] = None
            self._by_age.move_to_end(split)
