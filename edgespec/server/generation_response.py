"""One request, from its place in the queue to its last byte."""

import asyncio
import json
from collections.abc import Iterable

from fastapi.sse import format_sse_event
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgespec.decoding.results import Chunk
from edgespec.server.bodies import Bodies, Json
from edgespec.server.logs import log_refusal
from edgespec.server.refusals import ApiError, json_response
from edgespec.server.worker import Job, Worker

TOO_LATE = ApiError(
    408, "deadline_exceeded", "The answer missed its deadline; ask for less, or raise timeout_s."
)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# After the deadline, a caller who reads nothing is dropped.
_LAST_WORD_S = 2.0


class GenerationResponse(Response):
    """Sends no header before the first token, so that an early failure gets its own status."""

    def __init__(self, worker: Worker, job: Job, bodies: Bodies, timeout_s: float) -> None:
        super().__init__()
        self._worker, self._job, self._bodies, self._timeout_s = worker, job, bodies, timeout_s
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        self._worker.submit(job)
        sending = asyncio.ensure_future(self._send_all(scope, receive, send))
        leaving = asyncio.ensure_future(_disconnection(receive))
        try:
            done, _ = await asyncio.wait(
                [sending, leaving], timeout=self._timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                job.events.put_nowait(TOO_LATE)
                self._worker.abandon(job)
                await asyncio.wait([sending], timeout=_LAST_WORD_S)
            if sending.done():
                sending.result()
        finally:
            self._worker.abandon(job)
            sending.cancel()
            leaving.cancel()

    async def _send_all(self, scope: Scope, receive: Receive, send: Send) -> None:
        bodies = self._bodies
        while isinstance(event := await self._job.events.get(), Chunk):
            if self._job.streams:
                events = list(bodies.events(event))
                await self._stream(send, events, is_last=bodies.is_complete)
            elif event.result:
                bodies.add(event.result)
                if bodies.is_complete:
                    await json_response(bodies.whole())(scope, receive, send)
            if bodies.is_complete:
                return
        if self._has_begun:
            log_refusal(event.code, event.status)
            await self._stream(send, [event.body()], is_last=True)
        else:
            await event.response()(scope, receive, send)

    async def _stream(self, send: Send, events: Iterable[Json], *, is_last: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        lines = [*map(json.dumps, events), *["[DONE]"] * is_last]
        body = b"".join(format_sse_event(data_str=line) for line in lines)
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
