"""What chats and completions share: `n` choices for each prompt, one after another."""

import itertools
import json
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from fastapi.sse import format_sse_event
from starlette.requests import Request
from starlette.responses import Response

from edgespec.decoding.generation import Generation
from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.decoding.options import GenerationKeywords
from edgespec.decoding.results import Chunk, Result
from edgespec.model import Model
from edgespec.server.job_response import Bodies, Json
from edgespec.server.places import Hold
from edgespec.server.refusals import ApiError
from edgespec.server.routes.answers import answer_steps, figures, make_generation
from edgespec.server.routes.jobs import queued
from edgespec.server.routes.protocol import AnswerRequest
from edgespec.server.scheduler import Job, Steps
from edgespec.server.state import State

_DONE = format_sse_event(data_str="[DONE]")


class ChoiceBodies(Bodies[Chunk]):
    """Of one request, whose choices come one after another."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str
    _has_opened: bool

    def __init__(self, model: Model, request: AnswerRequest) -> None:
        self.streams = bool(request.stream)
        self._token_bytes = model.input_processor.grammars.token_bytes
        self._include_usage = request.stream_options and request.stream_options.include_usage
        self._per_prompt, self._count = request.n, request.n * request.prompt_count()
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model.name,
        }
        self._results: list[Result] = []
        self._choices: list[Json] = []
        self._begin_choice()

    @property
    def is_complete(self) -> bool:
        return len(self._results) == self._count

    def add(self, event: Chunk) -> None:
        result = event.result
        assert result is not None
        ending = self._ending(result.logprobs, result.finish_reason)
        self._choices.append(self._whole(result) | ending)
        self._end_choice(result)

    def whole(self) -> Json:
        summary = {"usage": self._usage(), "edgespec": figures(self._results[0])}
        return self._head | {"object": self.whole_kind, "choices": self._choices} | summary

    def stream(self, event: Chunk) -> bytes:
        framed = [format_sse_event(data_str=json.dumps(each)) for each in self._events(event)]
        return b"".join(framed) + _DONE * self.is_complete

    def stream_failure(self, error: ApiError) -> bytes:
        return format_sse_event(data_str=json.dumps(error.body())) + _DONE

    def _events(self, chunk: Chunk) -> Iterator[Json]:
        if not self._has_opened:
            self._has_opened = True
            yield from self._opening()
        for part in self._parts(chunk):
            step = {"tokens": len(chunk.token_ids), "drafted_characters": chunk.drafted_characters}
            yield self._event(part | self._ending(chunk.logprobs, None)) | {"edgespec": step}
        if result := chunk.result:
            for part in self._calls(result):
                yield self._event(part | self._ending(None, None))
            last = self._event(self._nothing() | self._ending(None, result.finish_reason))
            yield last | {"edgespec": figures(result)}
            self._end_choice(result)
            if self._include_usage and self.is_complete:
                yield last | {"choices": [], "usage": self._usage()}

    def _begin_choice(self) -> None:
        self._has_opened, self._bytes_so_far = False, b""

    def _end_choice(self, result: Result) -> None:
        self._results.append(result)
        self._begin_choice()

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self._results[:: self._per_prompt]
        read = sum(result.prompt_tokens for result in firsts)
        written = sum(result.new_tokens for result in self._results)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }

    def _event(self, choice: Json) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [choice]}

    def _ending(self, logprobs: Sequence[TokenLogprob] | None, reason: str | None) -> Json:
        shown = None if logprobs is None else self._logprobs(logprobs)
        return {"index": len(self._results), "logprobs": shown, "finish_reason": reason}

    def _opening(self) -> Iterator[Json]:
        yield from ()

    def _calls(self, result: Result) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def _whole(self, result: Result) -> Json: ...

    @abstractmethod
    def _parts(self, chunk: Chunk) -> Iterator[Json]:
        """At most one."""

    @abstractmethod
    def _nothing(self) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json: ...


async def answer_choices(
    state: State, request: AnswerRequest, http: Request, shape: type[ChoiceBodies], *, raw: bool
) -> Response:
    def prepare(job: Job) -> tuple[Steps, ChoiceBodies]:
        caller = http.state.peer.caller(request.caller_labels())
        steps = _choices(state, request, job, caller, http.state.hold, raw=raw)
        return steps, shape(state.model, request)

    return await queued(state, request, prepare)


def _choices(
    state: State, request: AnswerRequest, job: Job, caller: str, hold: Hold, *, raw: bool
) -> Steps:
    """Bad input is refused at once, in whichever prompt it is."""
    prompts, keywords = request.prompts(), request.keywords()
    seed, streams = keywords.get("seed"), bool(request.stream)

    def make(prompt: int, choice: int) -> Generation:
        own = GenerationKeywords(seed=None if seed is None else (seed + choice) % 2**64)
        return make_generation(state, prompts[prompt], keywords | own, hold, raw=raw)

    if keywords.get("logprobs") is not None:
        state.model.input_processor.grammars.token_bytes(0)  # a failure must precede the answer
    first = make(0, 0)
    for prompt in prompts[1:]:
        make_generation(state, prompt, {}, hold, raw=raw)

    def steps() -> Steps:
        yield from answer_steps(state, first, job, caller, streams=streams)
        # Each is made in its turn, since a grammar's state can take megabytes.
        for place in list(itertools.product(range(len(prompts)), range(request.n)))[1:]:
            if job.is_set():
                return
            yield from answer_steps(state, make(*place), job, caller, streams=streams)

    return steps()
