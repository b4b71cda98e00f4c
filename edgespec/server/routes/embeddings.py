"""/v1/embeddings."""

import base64
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np
from fastapi import FastAPI
from pydantic import Field
from starlette.responses import Response

from edgespec.bundle.tensors import Floats
from edgespec.embeddings.embedder import Embedder
from edgespec.embeddings.inputs import Limit
from edgespec.server.job_response import Bodies, Json
from edgespec.server.refusals import ApiError
from edgespec.server.routes.jobs import queued
from edgespec.server.routes.protocol import ERRORS, Items, QueuedRequest, TokenIds
from edgespec.server.routes.token_ids import own_ids
from edgespec.server.scheduler import Job, Steps
from edgespec.server.state import State

#: As OpenAI has it.
MOST_INPUTS = 2048

_Texts = Annotated[Items[str], Field(min_length=1, max_length=MOST_INPUTS)]
_IdLists = Annotated[Items[TokenIds], Field(min_length=1, max_length=MOST_INPUTS)]
#: The places of some inputs, and their vectors.
Batch = tuple[list[int], Floats]


class EmbeddingRequest(QueuedRequest):
    input: str | _Texts | TokenIds | _IdLists
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    #: As in vLLM, -1 is the model's limit.
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    user: str | None = None

    def token_ids(self, embedder: Embedder) -> list[list[int]]:
        given, limit = self.input, self._limit(embedder)
        listed = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if isinstance(listed[0], str):
            return embedder.inputs.of_texts(cast(list[str], listed), limit, self.prompt_name)
        return own_ids(embedder.inputs, cast(list[list[int]], listed), limit, self.prompt_name)

    def _limit(self, embedder: Embedder) -> Limit:
        tokens = self.truncate_prompt_tokens
        if tokens is None or tokens == -1:
            return embedder.inputs.limit(tokens == -1 or self.truncation == "auto")
        return embedder.inputs.limit(tokens, "truncate_prompt_tokens")


class EmbeddingBodies(Bodies[Batch]):
    def __init__(self, model: str, texts: list[list[int]], encoding_format: str) -> None:
        self._model, self._is_base64 = model, encoding_format == "base64"
        self._count, self._tokens = len(texts), sum(map(len, texts))
        self._vectors: dict[int, Any] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._vectors) == self._count

    def add(self, event: Batch) -> None:
        for place, vector in zip(*event, strict=True):
            self._vectors[place] = self._encoded(vector)

    def whole(self) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._vectors[index]}
            for index in range(self._count)
        ]
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        return {"object": "list", "data": data, "model": self._model, "usage": usage}

    def response(self) -> Response:
        return Response(msgspec.json.encode(self.whole()), media_type="application/json")

    def _encoded(self, vector: Floats) -> object:
        if self._is_base64:
            return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
        # Now, since writing millions of numbers at the end would hold up every other request.
        return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def add_routes(app: FastAPI, state: State) -> None:
    @app.post("/v1/embeddings", responses=ERRORS)
    async def embeddings(request: EmbeddingRequest) -> Response:
        embedder = state.model.embedder
        if embedder is None:
            message = "This server has no embedding model; set embedding_bundle, and restart it."
            raise ApiError(404, "model_not_found", message)

        def prepare(_: Job) -> tuple[Steps, EmbeddingBodies]:
            dimensions = embedder.resolve_dimensions(request.dimensions)
            texts = request.token_ids(embedder)
            bodies = EmbeddingBodies(embedder.name, texts, request.encoding_format)
            return embedder.batches(texts, dimensions), bodies

        return await queued(state, request, prepare)
