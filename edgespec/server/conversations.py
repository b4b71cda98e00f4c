"""The chats that `previous_response_id` can continue. They never reach the disk."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

MOST_STORED_BYTES = 32 << 20
# Of the keys and the tables.
_BYTES_PER_ENTRY = 1024


class Conversations:
    """When it is full, the caller who holds most loses its least recently used. For any thread."""

    def __init__(self, limit_bytes: int = MOST_STORED_BYTES) -> None:
        self._limit, self._lock = limit_bytes, threading.Lock()
        self._by_caller: dict[str, OrderedDict[str, bytes]] = {}
        self._bytes: Counter[str] = Counter()

    def get(self, caller: str, name: str) -> list[dict[str, Any]] | None:
        with self._lock:
            if name not in (own := self._by_caller.get(caller, OrderedDict())):
                return None
            own.move_to_end(name)
            text = own[name]
        messages: list[dict[str, Any]] = json.loads(text)
        return messages

    def size(self, caller: str, name: str) -> int:
        with self._lock:
            return len(self._by_caller.get(caller, OrderedDict()).get(name, b""))

    def add(self, caller: str, name: str, messages: Sequence[Mapping[str, Any]]) -> bool:
        """Whole, so that it outlasts the responses before it. Returns whether it is kept."""
        text = json.dumps(messages, ensure_ascii=False).encode()
        if len(text) + _BYTES_PER_ENTRY > self._limit:
            return False
        with self._lock:
            while self._bytes.total() + len(text) + _BYTES_PER_ENTRY > self._limit:
                self._evict(self._bytes.most_common(1)[0][0])
            self._by_caller.setdefault(caller, OrderedDict())[name] = text
            self._bytes[caller] += len(text) + _BYTES_PER_ENTRY
        return True

    def _evict(self, caller: str) -> None:
        _, text = self._by_caller[caller].popitem(last=False)
        self._bytes[caller] -= len(text) + _BYTES_PER_ENTRY
        if not self._by_caller[caller]:
            del self._by_caller[caller], self._bytes[caller]
