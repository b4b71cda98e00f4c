"""The HTTP interface: every route, behind the checks that all of them share."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from edgespec.server.admission import AdmissionMiddleware
from edgespec.server.refusals import ApiError
from edgespec.server.routes import chat, completions, models, status
from edgespec.server.state import State

_APIS = (chat, completions, models, status)


def make_app(state: State) -> FastAPI:
    # The interactive pages of FastAPI would load scripts from the network.
    version = importlib.metadata.version("edgespec")
    app = FastAPI(title="edgespec", version=version, docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    app.add_middleware(AdmissionMiddleware, state=state, routes=app.routes)
    if origins := state.settings.allow_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_exception_handler(RequestValidationError, _refuse_field)
    app.add_exception_handler(HTTPException, _refuse_route)
    for api in _APIS:
        api.add_routes(app, state)
    return app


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
