"""The HTTP interface."""

import asyncio
import importlib.metadata
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from edgespec.decoding.options import GenerationKeywords
from edgespec.errors import OptionError, PromptError
from edgespec.server.admission import AdmissionMiddleware
from edgespec.server.bodies import Bodies, ChatBodies, CompletionBodies
from edgespec.server.choices import stream_choices
from edgespec.server.generation_response import TOO_LATE, GenerationResponse
from edgespec.server.peers import Peer
from edgespec.server.protocol import AnswerRequest, ChatRequest, CompletionRequest, Error
from edgespec.server.refusals import ApiError, json_response
from edgespec.server.state import State
from edgespec.server.worker import Job

_PREPARERS = 4
_PAGE = Path(__file__).with_name("page.html")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'self'"
)
_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "A refusal"},
    503: {"model": Error, "description": "Loading or stopping"},
}
_ANSWERS = _ERRORS | {200: {"description": "As OpenAI's", "content": {"text/event-stream": {}}}}


def make_app(state: State) -> FastAPI:
    # The interactive pages of FastAPI would load scripts from the network.
    version = importlib.metadata.version("edgespec")
    app = FastAPI(title="edgespec", version=version, docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    app.add_middleware(AdmissionMiddleware, state=state)
    if origins := state.settings.allow_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_exception_handler(RequestValidationError, _refuse_field)
    app.add_exception_handler(HTTPException, _refuse_route)
    _add_answer_routes(app, state)
    _add_model_routes(app, state)

    @app.get("/health", responses={503: {"description": "No request would be answered now"}})
    async def health() -> Response:
        report, answers = await asyncio.to_thread(state.health)
        return json_response(report, 200 if answers else 503)

    @app.get("/metrics", response_class=PlainTextResponse, responses=_ERRORS)
    async def metrics() -> Response:
        text = await asyncio.to_thread(state.metrics.text)
        return Response(text, media_type="text/plain; version=0.0.4")

    page_text = _PAGE.read_bytes()

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        return HTMLResponse(page_text, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _add_answer_routes(app: FastAPI, state: State) -> None:
    # Prompts and schemas are compiled beside the running answer, and a slow one holds up nobody.
    preparer = ThreadPoolExecutor(_PREPARERS, "preparer")

    async def answer(request: AnswerRequest, peer: Peer, shape: type[Bodies]) -> Response:
        settings, model, start = state.settings, state.worker.model, time.monotonic()
        assert model is not None
        job = Job(state.worker, streams=bool(request.stream))

        def prepare() -> None:
            own = GenerationKeywords(cactus_delta=settings.cactus_delta)
            with state.worker.preparing():
                caller = peer.caller(request.caller_labels())
                job.chunks = stream_choices(model, request, own, caller, job)

        timeout_s = min(settings.timeout_s, request.timeout_s or settings.timeout_s)
        try:
            await asyncio.wait_for(asyncio.wrap_future(preparer.submit(prepare)), timeout_s)
        except asyncio.TimeoutError:
            return TOO_LATE.response()
        except (OptionError, PromptError) as error:
            return ApiError.of(error).response()
        bodies = shape(model, request)
        return GenerationResponse(state.worker, job, bodies, start + timeout_s - time.monotonic())

    @app.post("/v1/chat/completions", responses=_ANSWERS)
    async def chat_completions(request: ChatRequest, http: Request) -> Response:
        return await answer(request, http.state.peer, ChatBodies)

    @app.post("/v1/completions", responses=_ANSWERS)
    async def completions(request: CompletionRequest, http: Request) -> Response:
        return await answer(request, http.state.peer, CompletionBodies)


def _add_model_routes(app: FastAPI, state: State) -> None:
    started = int(time.time())

    def described() -> dict[str, Any]:
        model = state.ready_model()
        own = {"id": model.name, "object": "model", "created": started, "owned_by": "edgespec"}
        return own | {"max_model_len": model.context}

    @app.get("/v1/models", responses=_ERRORS)
    async def models() -> Response:
        return json_response({"object": "list", "data": [described()]})

    @app.get("/v1/models/{name:path}", responses=_ERRORS)
    async def model(name: str) -> Response:
        if name != described()["id"]:
            raise ApiError(404, "model_not_found", "There is no such model; see /v1/models.")
        return json_response(described())


async def _refuse_field(_: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    # Of a union's alternatives, the one that got furthest says most.
    first = error.errors()[0]["loc"][:2]
    fault = max((f for f in error.errors() if f["loc"][:2] == first), key=_progress)
    path = [str(part) for part in fault["loc"][1:]]
    name = ".".join(part for part in path if part.replace("_", "").isalnum())[:200] or "body"
    if fault["type"] == "extra_forbidden":
        code, message = "unsupported_parameter", f"{name} is not supported; leave it out."
    else:
        code, message = "invalid_value", f"{name} is not valid ({fault['msg']}); correct it."
    return ApiError(400, code, message, path[0][:200] if path else None).response()


def _progress(fault: Mapping[str, Any]) -> tuple[int, bool]:
    return len(fault["loc"]), not fault["type"].endswith("_type")


async def _refuse_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}; /openapi.json lists the routes."
    response = ApiError(error.status_code, "invalid_route", message).response()
    response.headers.update(error.headers or {})
    return response
