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

    def described() -> dict[str, Any]:
        model = state.ready_model()
        own = {"id": model.name, "object": "model", "created": started, "owned_by": "edgespec"}
        return own | {"max_model_len": model.context}

    @app.get("/v1/models", responses=ERRORS)
    async def models() -> Response:
        return json_response({"object": "list", "data": [described()]})

    @app.get("/v1/models/{name:path}", responses=ERRORS)
    async def model(name: str) -> Response:
        if name != described()["id"]:
            raise ApiError(404, "model_not_found", "There is no such model; see /v1/models.")
        return json_response(described())
