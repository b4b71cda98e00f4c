"""Health, metrics, and the chat page."""

import asyncio
from pathlib import Path

from fastapi import FastAPI
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from edgespec.server.refusals import json_response
from edgespec.server.routes.protocol import ERRORS
from edgespec.server.state import State

_PAGE = Path(__file__).parent.with_name("page.html")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'self'"
)


def add_routes(app: FastAPI, state: State) -> None:
    @app.get("/health", responses={503: {"description": "No request would be answered now"}})
    async def health() -> Response:
        report, answers = await asyncio.to_thread(state.health)
        return json_response(report, 200 if answers else 503)

    @app.get("/metrics", response_class=PlainTextResponse, responses=ERRORS)
    async def metrics() -> Response:
        text = await asyncio.to_thread(state.metrics.text)
        return Response(text, media_type="text/plain; version=0.0.4")

    page_text = _PAGE.read_bytes()

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        return HTMLResponse(page_text, headers={"Content-Security-Policy": _PAGE_POLICY})
