"""/tokenize and /detokenize, in vLLM's form."""

import functools
from typing import Annotated, Any

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.responses import Response

from edgespec.decoding.options import GenerationKeywords
from edgespec.errors import OptionError
from edgespec.server.image_hosts import allow_fetching
from edgespec.server.job_response import Json
from edgespec.server.places import Hold
from edgespec.server.refusals import json_response
from edgespec.server.routes.chat import Messages, Tools, dumped
from edgespec.server.routes.jobs import prepared
from edgespec.server.routes.protocol import ERRORS, Items, QueuedRequest
from edgespec.server.state import State


class TokenizeRequest(QueuedRequest):
    prompt: str | None = None
    messages: Messages | None = None
    #: A chat's are its template's.
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(QueuedRequest):
    tokens: Items[Annotated[int, Field(ge=0, lt=2**31)]]


def _tokenize(state: State, request: TokenizeRequest, hold: Hold) -> Json:
    model, is_raw = state.model, request.prompt is not None
    if is_raw == (request.messages is not None):
        raise OptionError("The request needs either prompt or messages; give one of them.")
    if request.add_generation_prompt and request.continue_final_message:
        raise OptionError(
            "add_generation_prompt does not go with continue_final_message; leave it out."
        )
    if request.add_special_tokens and not is_raw:
        raise OptionError(
            "A chat's special tokens are its template's; leave out add_special_tokens."
        )
    keywords = GenerationKeywords(
        tools=dumped(request.tools),
        chat_template_kwargs=request.chat_template_kwargs,
        reasoning_effort=request.reasoning_effort,
        continue_final_message=request.continue_final_message,
        image_detail=state.settings.image_detail,
    )
    prompt = request.prompt if is_raw else dumped(request.messages)
    if model.takes_images:
        allow_fetching(prompt or [], state.settings.image_hosts, hold)
    bare = (request.add_special_tokens if is_raw else request.add_generation_prompt) is False
    tokens = (
        model.input_processor.tokenize(prompt, keywords, raw=is_raw, bare=bare) if prompt else []
    )
    spellings = list(map(model.tokenizer.spelling, tokens)) if request.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": model.context,
        "tokens": tokens,
        "token_strs": spellings,
    }


def _detokenize(state: State, request: DetokenizeRequest) -> Json:
    tokenizer = state.model.tokenizer
    if unknown := [token for token in set(request.tokens) if tokenizer.spelling(token) is None]:
        raise OptionError(f"This model has no token {min(unknown)}; give ids from /tokenize.")
    return {"prompt": tokenizer.spell(request.tokens)}


def add_routes(app: FastAPI, state: State) -> None:
    @app.post("/tokenize", responses=ERRORS)
    async def tokenize(request: TokenizeRequest, http: Request) -> Response:
        work = functools.partial(_tokenize, state, request, http.state.hold)
        return json_response(await prepared(state, request, work))

    @app.post("/detokenize", responses=ERRORS)
    async def detokenize(request: DetokenizeRequest) -> Response:
        return json_response(await prepared(state, request, lambda: _detokenize(state, request)))
