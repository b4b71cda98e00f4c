"""What a request must pass before a route sees it."""

import asyncio
import logging
from collections.abc import Sequence

import pydantic_core
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgespec.errors import first_line
from edgespec.server.access import Access
from edgespec.server.logs import describe_failure
from edgespec.server.places import MOST_LARGE_BYTES
from edgespec.server.refusals import ApiError
from edgespec.server.state import State

logger = logging.getLogger(__name__)

MOST_BODY_BYTES, MOST_NESTING = 4 << 20, 64
#: For a vision model, so that a phone's photograph fits.
MOST_BODY_BYTES_WITH_IMAGES = 16 << 20
# Parsing takes about 100 bytes per value. LangChain sends 300,000 token ids to embed at once.
_MOST_VALUES = 310_000
# What a value counts as in the queue, where a byte of text is held about three times too.
_BYTES_PER_VALUE = 32
_BODY_TIMEOUT_S = 30
# Of all bodies together. Small ones pass anyway: the limit on connections bounds those.
_MOST_ARRIVING_BYTES, _SMALL_BODY_BYTES = 32 << 20, 128 << 10


class AdmissionMiddleware:
    """A request takes its place in the queue once it is whole, so a slow sender holds none."""

    def __init__(self, app: ASGIApp, state: State, routes: Sequence[BaseRoute]) -> None:
        self._app, self._state, self._access = app, state, Access(state.settings)
        self._routes = routes
        self._arriving_bytes = self._unchecked_bytes = self._being_checked = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def counting(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                self._state.metrics.count_response(message["status"])
            await send(message)

        try:
            await self._pass(scope, receive, counting)
        except Exception as error:
            if not isinstance(error, ApiError):
                logger.error("A request failed. %s", describe_failure(error))
                error = ApiError(500, "internal_error", "See the server's log.")
            if not has_begun:
                await error.response()(scope, receive, counting)

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._access.check_origin(headers)
        self._access.check_key(scope["path"], headers)
        matches = (route.matches(scope)[0] for route in self._routes)
        if scope["method"] != "POST" or Match.FULL not in matches:
            await self._app(scope, receive, send)
            return
        sees = self._state.ready_model().takes_images
        reading = self._read_body(
            headers, receive, MOST_BODY_BYTES_WITH_IMAGES if sees else MOST_BODY_BYTES
        )
        try:
            body = await asyncio.wait_for(reading, _BODY_TIMEOUT_S)
        except asyncio.TimeoutError as error:
            raise ApiError(408, "slow_body", "The body took too long; send it again.") from error
        await self._queue(body, scope, receive, send)

    async def _queue(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        priority, values = await self._check(body)
        self._state.ready_model()
        with self._state.places.take(priority) as hold:
            hold(max(len(body), values * _BYTES_PER_VALUE))
            unread = [{"type": "http.request", "body": body}]

            async def replaying() -> Message:
                return unread.pop() if unread else await receive()

            # curl -d calls its JSON a form.
            others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
            as_json = {**scope, "headers": [*others, (b"content-type", b"application/json")]}
            as_json["state"] = {**scope.get("state", {}), "hold": hold}
            await self._app(as_json, replaying, send)

    async def _check(self, body: bytes) -> tuple[int, int]:
        if len(body) <= _SMALL_BODY_BYTES:
            return _check_json(body)
        self._state.places.check_any_left(besides=self._being_checked)
        large = len(body) if len(body) > MOST_BODY_BYTES else 0
        if self._unchecked_bytes + large > MOST_LARGE_BYTES:
            raise _too_many_arriving()
        self._being_checked += 1
        self._unchecked_bytes += large
        try:
            return await asyncio.to_thread(_check_json, body)
        finally:
            self._being_checked -= 1
            self._unchecked_bytes -= large

    async def _read_body(self, headers: Headers, receive: Receive, most: int) -> bytes:
        body, announced = bytearray(), int(headers.get("content-length", 0))
        try:
            while max(announced, len(body)) <= most:
                if len(body) > _SMALL_BODY_BYTES and self._arriving_bytes > _MOST_ARRIVING_BYTES:
                    raise _too_many_arriving()
                event = await receive()
                if event["type"] == "http.disconnect":
                    raise ApiError(408, "slow_body", "The body did not arrive; send it again.")
                body += (piece := event.get("body", b""))
                self._arriving_bytes += len(piece)
                if not event.get("more_body") and len(body) <= most:
                    return bytes(body)
        finally:
            self._arriving_bytes -= len(body)
        message = f"The body has over {most} bytes; shorten it."
        raise ApiError(413, "body_too_large", message)


def _too_many_arriving() -> ApiError:
    return ApiError(429, "queue_full", "Too many large bodies are arriving; try again shortly.")


def _count_values(body: bytes) -> int:
    """Before parsing, which would hold up every thread for a second on a million of them."""
    unescaped = body.replace(rb"\\", b"").replace(rb"\"", b"")
    bare = b"0".join(unescaped.split(b'"')[::2]).translate(None, b" \t\r\n")
    return sum(map(bare.count, (b",", b"[", b"{"))) - bare.count(b"[]") - bare.count(b"{}")


def _check_json(body: bytes) -> tuple[int, int]:
    """Returns the priority and the number of values. The route refuses a bad priority."""
    if (values := _count_values(body)) > _MOST_VALUES:
        message = f"The body has over {_MOST_VALUES} values; shorten it."
        raise ApiError(400, "too_many_values", message)
    try:
        parsed = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        message = f"The body is not JSON ({first_line(error)}); send one object, as UTF-8."
        raise ApiError(400, "invalid_json", message) from error
    level = [parsed]
    for _ in range(MOST_NESTING + 1):
        containers = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        level = [value for container in containers for value in container]
    if level:
        message = f"The body is nested over {MOST_NESTING} levels deep; flatten it."
        raise ApiError(400, "nested_too_deeply", message)
    priority = parsed.get("priority") if isinstance(parsed, dict) else None
    return priority if type(priority) is int else 0, values
