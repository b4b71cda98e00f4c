"""Answers in the shapes of OpenAI's two routes."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.decoding.results import Chunk, Result
from edgespec.model import Model
from edgespec.server.protocol import AnswerRequest

Json = dict[str, Any]

# Of a result, beside OpenAI's own fields.
_FIGURES = (
    "steps",
    "mean_accepted",
    "ttft_s",
    "decode_tokens_per_s",
    "seed",
    "watts",
    "joules_per_token",
    "energy_reliable",
    "peak_celsius",
    "throttled",
)


class Bodies(ABC):
    """Of one request, whose choices come one after another."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str
    _has_opened: bool

    def __init__(self, model: Model, request: AnswerRequest) -> None:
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

    def add(self, result: Result) -> None:
        """Where nothing is streamed."""
        ending = self._ending(result.logprobs, result.finish_reason)
        self._choices.append(self._whole(result) | ending)
        self._end_choice(result)

    def whole(self) -> Json:
        summary = {"usage": self._usage(), "edgespec": _figures(self._results[0])}
        return self._head | {"object": self.whole_kind, "choices": self._choices} | summary

    def events(self, chunk: Chunk) -> Iterator[Json]:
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
            yield last | {"edgespec": _figures(result)}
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


class ChatBodies(Bodies):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _opening(self) -> Iterator[Json]:
        yield self._event(
            {"delta": {"role": "assistant", "content": ""}} | self._ending(None, None)
        )

    def _whole(self, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": _tool_calls(result)}
        return {"message": message}

    def _parts(self, chunk: Chunk) -> Iterator[Json]:
        texts = {"reasoning_content": chunk.reasoning, "content": chunk.text}
        if chunk.text or chunk.reasoning or chunk.logprobs:
            yield {"delta": {key: text for key, text in texts.items() if text}}

    def _calls(self, result: Result) -> Iterator[Json]:
        for index, call in enumerate(_tool_calls(result)):
            yield {"delta": {"tool_calls": [call | {"index": index}]}}

    def _nothing(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        content = [
            entry(own.token_id, own.logprob) | {"top_logprobs": [entry(*pair) for pair in own.top]}
            for own in logprobs
        ]
        return {"content": content, "refusal": None}


class CompletionBodies(Bodies):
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


def _tool_calls(result: Result) -> list[Json]:
    # Mistral's template refuses an id that is not of nine letters and digits.
    return [
        {"id": secrets.token_hex(5)[:9], "type": "function", "function": vars(call)}
        for call in result.tool_calls
    ]


def _figures(result: Result) -> Json:
    return {name: getattr(result, name) for name in _FIGURES}
