"""/v1/models."""

import time
from typing import Any

from fastapi import FastAPI
from starlette.responses import Response

from edgespec.server.refusals import ApiError, json_response
from edgespec.server.routes.protocol import ERRORS
from edgespec.server.state import State


def add_routes(app: FastAPI, state: State) -> None:
    started = int(time.time())

    def described() -> list[dict[str, Any]]:
        """The language model comes first, where clients look for it."""
        model = state.ready_model()
        limits = [(model.name, model.context)]
        limits += [(model.embedder.name, model.embedder.max_tokens)] if model.embedder else []
        shared = {"object": "model", "created": started, "owned_by": "edgespec"}
        return [{"id": name, **shared, "max_model_len": limit} for name, limit in limits]

    @app.get("/v1/models", responses=ERRORS)
    async def models() -> Response:
        return json_response({"object": "list", "data": described()})

    @app.get("/v1/models/{name:path}", responses=ERRORS)
    async def model(name: str) -> Response:
        found = [each for each in described() if each["id"] == name]
        if not found:
            raise ApiError(404, "model_not_found", "There is no such model; see /v1/models.")
        return json_response(found[0])
