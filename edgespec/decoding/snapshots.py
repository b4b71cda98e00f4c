"""A recurrent model's state after some earlier texts. Its cache can go back only to these."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.decoding.caller import Caller
from edgespec.decoding.joint_cache import JointCache

#: Even without a prefix cache: one after the system message, and one for a chat's next turn.
LEAST_SNAPSHOTS = 2
#: Fewer rows than this are computed again in about the time that a snapshot costs.
LEAST_SAVED_ROWS = 32


def snapshot_places(
    reused: int, message_ends: list[int], reach: int, length: int, image_end: int = 0
) -> list[int]:
    """Where later prompts are likely to part from one of this `length`.

    That is after its first message, where it has itself parted from an earlier one, and before the
    generation prompt: a template drops old reasoning, so a chat's next turn differs from there on.
    Another question about its last image parts from it at `image_end`.
    """
    places = [reused]
    for place in sorted({*message_ends[:1], reach, image_end, *message_ends[-1:]}):
        if places[-1] + LEAST_SAVED_ROWS <= place < length:
            places.append(place)
    return places[1:]


@dataclass(eq=False)
class Snapshot:
    tokens: list[int]
    owner: str | None
    memory: NDArray[np.uint8]
    #: Of a warm prompt, which serves every caller.
    is_shared: bool = False


class Snapshots:
    """The least recently used goes first. One that is held under a key has memory of its own."""

    def __init__(self, backend: Backend | JointCache, count: int) -> None:
        self._backend = backend
        self._free = [np.ones(backend.snapshot_bytes(), np.uint8) for _ in range(count)]
        self._by_age: list[Snapshot] = []
        self._holds: dict[Hashable, Snapshot] = {}

    def clear(self) -> None:
        """All but what is held."""
        self._free += [snapshot.memory for snapshot in self._by_age]
        self._by_age = []

    def longest(self, tokens: list[int], caller: Caller) -> Snapshot | None:
        """Of those that `tokens` start with. The shortest is spared too: it serves other chats."""
        usable = [
            each
            for each in (*self._by_age, *self._holds.values())
            if (each.is_shared or each.owner == caller.name)
            and tokens[: len(each.tokens)] == each.tokens
        ]
        usable.sort(key=lambda each: len(each.tokens))
        for each in (*usable[-1:], *usable[:1]):
            if each in self._by_age:
                self._by_age.remove(each)
                self._by_age.append(each)
        return usable[-1] if usable else None

    def take(self, held: list[int], owner: str | None, spared: Snapshot | None = None) -> None:
        """Of the backend, which has exactly `held`."""
        if any((each.owner, each.tokens) == (owner, held) for each in self._by_age):
            return
        if not self._free:
            oldest = next(each for each in self._by_age if each is not spared)
            self._by_age.remove(oldest)
            self._free.append(oldest.memory)
        self._backend.save_snapshot(self._free[-1])
        self._by_age.append(Snapshot(list(held), owner, self._free.pop()))

    def hold(self, key: Hashable, held: list[int], owner: str | None, *, is_shared: bool) -> None:
        memory = np.empty(self._backend.snapshot_bytes(), np.uint8)
        self._backend.save_snapshot(memory)
        self._holds[key] = Snapshot(list(held), owner, memory, is_shared)

    def release(self, key: Hashable) -> None:
        self._holds.pop(key, None)
