"""One request, from its place in the queue to its last byte."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgespec.server.logs import log_refusal
from edgespec.server.refusals import ApiError, json_response
from edgespec.server.scheduler import Job, Scheduler

Json = dict[str, Any]
Event = TypeVar("Event")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# After the deadline, a caller who reads nothing is dropped.
_LAST_WORD_S = 2.0


def too_late() -> ApiError:
    message = "The answer missed its deadline; ask for less, or raise timeout_s."
    return ApiError(408, "deadline_exceeded", message)


class Bodies(ABC, Generic[Event]):
    """Puts what the steps of one job yield into an API's shape. It belongs to the event loop."""

    #: Whether `stream` and `stream_failure` are called, or `add` and `whole`.
    streams = False

    @property
    @abstractmethod
    def is_complete(self) -> bool: ...

    @abstractmethod
    def add(self, event: Event) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def response(self) -> Response:
        return json_response(self.whole())

    def stream(self, event: Event) -> bytes:
        """Server-sent events."""
        raise NotImplementedError

    def stream_failure(self, error: ApiError) -> bytes:
        """The end of a stream that has begun."""
        raise NotImplementedError


class JobResponse(Response):
    """Sends no header before the first event, so that an early failure gets its own status."""

    def __init__(
        self, scheduler: Scheduler, job: Job, bodies: Bodies[Any], timeout_s: float
    ) -> None:
        super().__init__()
        self._scheduler, self._job = scheduler, job
        self._bodies, self._timeout_s = bodies, timeout_s
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        self._scheduler.submit(job)
        sending = asyncio.ensure_future(self._send_all(scope, receive, send))
        leaving = asyncio.ensure_future(_disconnection(receive))
        try:
            done, _ = await asyncio.wait(
                [sending, leaving], timeout=self._timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                job.events.put_nowait(too_late())
                self._scheduler.abandon(job)
                await asyncio.wait([sending], timeout=_LAST_WORD_S)
            if sending.done():
                sending.result()
        finally:
            self._scheduler.abandon(job)
            sending.cancel()
            leaving.cancel()

    async def _send_all(self, scope: Scope, receive: Receive, send: Send) -> None:
        bodies = self._bodies
        while not isinstance(event := await self._job.events.get(), ApiError):
            if bodies.streams:
                body = bodies.stream(event)
                await self._stream(send, body, is_last=bodies.is_complete)
            else:
                bodies.add(event)
                if bodies.is_complete:
                    await bodies.response()(scope, receive, send)
            if bodies.is_complete:
                return
        if self._has_begun:
            log_refusal(event.code, event.status)
            await self._stream(send, bodies.stream_failure(event), is_last=True)
        else:
            await event.response()(scope, receive, send)

    async def _stream(self, send: Send, body: bytes, *, is_last: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
