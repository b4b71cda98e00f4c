"""The HTTP interface: every route, behind the checks that all of them share."""

import importlib.metadata

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from edgespec.server.admission import AdmissionMiddleware
from edgespec.server.refusals import ApiError
from edgespec.server.routes import chat, completions, embeddings, models, responses, status, tokens
from edgespec.server.state import State

_APIS = (chat, completions, responses, embeddings, tokens, models, status)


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
    faults = [fault | {"loc": fault["loc"][1:]} for fault in error.errors()]
    return ApiError.of_fields(faults).response()


async def _refuse_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}; /openapi.json lists the routes."
    response = ApiError(error.status_code, "invalid_route", message).response()
    response.headers.update(error.headers or {})
    return response
