"""HTTP connections, of which none may hold a descriptor without using it."""

import asyncio
import resource
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from edgespec.server.logs import log_refusal
from edgespec.server.peers import Peer

# Longer than clients and proxies keep a connection, so that they close it and meet no reset.
KEEP_ALIVE_S = 75
HEADER_TIMEOUT_S, READER_TIMEOUT_S = 10.0, 30.0
#: asyncio accepts so many at a time, before any of them can be counted.
ACCEPTED_AT_ONCE = 16
_SPARE_CONNECTIONS = 256


def connection_limit(max_queue: int) -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(max_queue + _SPARE_CONNECTIONS, descriptors // 2)


class Connection(H11Protocol):
    """uvicorn waits for headers and for readers without end, and its own limit shuts out /health.

    Each request finds its `Peer` in the scope's state.
    """

    def __init__(self, *, limit: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._routes, self.app = self.app, self._serve
        self._requests = 0
        self._quiet_since = time.monotonic()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"peer": Peer(transport)}
        self._start_timer("slow_headers", HEADER_TIMEOUT_S)
        if len(self.connections) > self._limit:
            # At worst that is this one.
            idle = [c for c in self.connections if isinstance(c, Connection) and c._is_idle]
            min(idle, key=lambda c: c._quiet_since)._drop("too_many_connections")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timers(*self._timers)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        unparsed, _ = self.conn.trailing_data
        if unparsed and not self._requests:
            self._start_timer("slow_headers", HEADER_TIMEOUT_S)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer("slow_reader", READER_TIMEOUT_S)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timers("slow_reader")

    @property
    def _is_idle(self) -> bool:
        """Whether no whole request waits for its answer."""
        return not self.cycle or self.cycle.response_complete or self.cycle.more_body

    async def _serve(self, *arguments: Any) -> None:
        self._stop_timers("slow_headers", "idle")
        self._requests += 1
        self._quiet_since = time.monotonic()
        try:
            await self._routes(*arguments)
        finally:
            self._requests -= 1
            self._quiet_since = time.monotonic()
            if not self._requests:
                # uvicorn's own close waits for ever if the last bytes are never read.
                self._start_timer("idle", KEEP_ALIVE_S + HEADER_TIMEOUT_S)

    def _start_timer(self, reason: str, seconds: float) -> None:
        if reason not in self._timers and self in self.connections:
            self._timers[reason] = self.loop.call_later(seconds, self._drop, reason)

    def _stop_timers(self, *reasons: str) -> None:
        for reason in reasons:
            if timer := self._timers.pop(reason, None):
                timer.cancel()

    def _drop(self, reason: str) -> None:
        log_refusal(reason)
        self.connections.discard(self)
        self.transport.abort()
