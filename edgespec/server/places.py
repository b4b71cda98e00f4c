"""The bound on requests that are being prepared, are waiting or are running."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from edgespec.server.refusals import ApiError

#: Beyond `max_queue`. One priority takes at most half, so a flood leaves some for a more urgent.
SPARE_PLACES = 8
#: A place has room for the first. Requests that hold more share the second with those ahead.
USUAL_BYTES, MOST_LARGE_BYTES = 4 << 20, 48 << 20

#: Counts more bytes that a request keeps until its answer, or refuses it. For any thread.
Hold = Callable[[int], None]


@dataclass(eq=False)
class _Place:
    priority: int
    bytes: int = 0


class Places:
    """Belongs to the event loop."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._places: list[_Place] = []
        self._holding = threading.Lock()

    @property
    def taken(self) -> int:
        return len(self._places)

    def check_any_left(self, besides: int = 0) -> None:
        """Before a request's priority is known."""
        if self.taken + besides > self._max_queue + SPARE_PLACES:
            raise self._full()

    @contextlib.contextmanager
    def take(self, priority: int) -> Iterator[Hold]:
        self.check_any_left()
        ahead = sum(other.priority <= priority for other in self._places)
        is_urgent = ahead < min(self.taken, SPARE_PLACES // 2)
        if self.taken > self._max_queue and not is_urgent:
            raise self._full()
        self._places.append(place := _Place(priority))
        try:
            yield functools.partial(self._hold, place)
        finally:
            self._places.remove(place)

    def _hold(self, place: _Place, more: int) -> None:
        with self._holding:
            size = place.bytes + more
            large = [p for p in self._places.copy() if p is not place and p.bytes > USUAL_BYTES]
            ahead = sum(other.bytes for other in large if other.priority <= place.priority)
            is_behind_too_much = ahead and ahead + size > MOST_LARGE_BYTES
            # Floods at two priorities still leave room for a more urgent request.
            is_full = sum(other.bytes for other in large) > 2 * MOST_LARGE_BYTES
            if size > USUAL_BYTES and (is_behind_too_much or is_full):
                message = "Too many large requests are waiting; try again shortly."
                raise ApiError(429, "queue_full", message)
            place.bytes = size

    def _full(self) -> ApiError:
        message = f"The queue is full, with max_queue = {self._max_queue}; try again shortly."
        return ApiError(429, "queue_full", message)
