"""The bound on requests that are being prepared, are waiting or are running."""

import contextlib
from collections.abc import Iterator

from edgespec.server.refusals import ApiError

#: Beyond `max_queue`. One priority takes at most half, so a flood leaves some for a more urgent.
SPARE_PLACES = 8


class Places:
    """Belongs to the event loop."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._priorities: list[int] = []

    @property
    def taken(self) -> int:
        return len(self._priorities)

    def check_any_left(self, besides: int = 0) -> None:
        """Before a request's priority is known."""
        if self.taken + besides > self._max_queue + SPARE_PLACES:
            raise self._full()

    @contextlib.contextmanager
    def take(self, priority: int) -> Iterator[None]:
        self.check_any_left()
        ahead = sum(other <= priority for other in self._priorities)
        is_urgent = ahead < min(self.taken, SPARE_PLACES // 2)
        if self.taken > self._max_queue and not is_urgent:
            raise self._full()
        self._priorities.append(priority)
        try:
            yield
        finally:
            self._priorities.remove(priority)

    def _full(self) -> ApiError:
        message = f"{self._max_queue} requests are waiting already; try again shortly."
        return ApiError(429, "queue_full", message)
