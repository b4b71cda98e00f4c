"""/v1/completions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.responses import Response

from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.decoding.options import GenerationKeywords
from edgespec.decoding.results import Chunk, Result
from edgespec.errors import OptionError
from edgespec.server.job_response import Json
from edgespec.server.routes.choices import ChoiceBodies, answer_choices
from edgespec.server.routes.protocol import (
    ANSWERS,
    MOST_CHOICES,
    Alternatives,
    AnswerRequest,
    Choices,
    Items,
    TokenIds,
)
from edgespec.server.state import State
from edgespec.text.prompt import Prompt

_COMPLETION_TOKENS = 16  # OpenAI's default


class CompletionRequest(AnswerRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[Items[str | TokenIds], Field(min_length=1, max_length=MOST_CHOICES)]
    )
    logprobs: Alternatives | None = None
    best_of: Choices | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    def prompt_count(self) -> int:
        return len(self.prompts())

    def keywords(self) -> GenerationKeywords:
        if (self.best_of or 1) > self.n:
            raise OptionError("best_of above n is not supported; ask for n, and choose yourself.")
        if (count := self.n * self.prompt_count()) > MOST_CHOICES:
            raise OptionError(
                f"The request asks for {count} answers, and the limit is {MOST_CHOICES}; split it."
            )
        return super().keywords() | GenerationKeywords(
            max_tokens=self.max_tokens or _COMPLETION_TOKENS, logprobs=self.logprobs
        )


class CompletionBodies(ChoiceBodies):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def _whole(self, result: Result) -> Json:
        return {"text": result.text}

    def _parts(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.logprobs:
            yield {"text": chunk.text}

    def _nothing(self) -> Json:
        return {"text": ""}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        def spelled(token: int) -> str:
            return self._token_bytes(token).decode(errors="backslashreplace")

        offsets = []
        for own in logprobs:
            offsets.append(len(self._bytes_so_far.decode(errors="replace")))
            self._bytes_so_far += self._token_bytes(own.token_id)
        return {
            "tokens": [spelled(own.token_id) for own in logprobs],
            "token_logprobs": [own.logprob for own in logprobs],
            "top_logprobs": [{spelled(t): value for t, value in own.top} for own in logprobs],
            "text_offset": offsets,
        }


def add_routes(app: FastAPI, state: State) -> None:
    @app.post("/v1/completions", responses=ANSWERS)
    async def completions(request: CompletionRequest, http: Request) -> Response:
        return await answer_choices(state, request, http, CompletionBodies, raw=True)
