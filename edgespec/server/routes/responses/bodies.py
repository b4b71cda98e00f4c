"""A response: its items as they grow, and the named events that tell of each change."""

import itertools
import json
import secrets
import time
from collections.abc import Callable

from fastapi.sse import format_sse_event

from edgespec.decoding.generation import Generation
from edgespec.decoding.results import Chunk, Result
from edgespec.server.job_response import Bodies, Json
from edgespec.server.refusals import ApiError
from edgespec.server.routes.answers import figures
from edgespec.server.routes.chat import logprob_entries, message_of
from edgespec.server.routes.responses.request import ResponseRequest
from edgespec.server.state import State

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "tool_choice",
    "tools",
    "top_logprobs",
    "user",
}


class ResponseBodies(Bodies[Chunk]):
    """A response that is not streamed is built in the same way, from one chunk."""

    def __init__(
        self,
        state: State,
        request: ResponseRequest,
        generation: Generation,
        store: Callable[[str, Json], bool],
    ) -> None:
        """`store` gets the id and the answer as a chat's message, and says whether it is kept."""
        self.streams, self._generation, self._store = bool(request.stream), generation, store
        self._token_bytes = state.model.input_processor.grammars.token_bytes
        text = request.text.model_dump(by_alias=True, exclude_none=True) if request.text else {}
        self._items: list[Json] = []
        self._response: Json = request.model_dump(include=_ECHOED) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": state.model.name,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": request.store is not False,
            "temperature": generation.sampling.temperature,
            "top_p": generation.sampling.top_p,
            "text": {"format": {"type": "text"}} | text,
            "truncation": request.truncation or state.settings.truncation,
        }
        self._response["tools"] = self._response["tools"] or []
        # Only labels are valid here, though any value is taken.
        labels = (request.metadata or {}).items()
        self._response["metadata"] = {key: v for key, v in labels if isinstance(v, str)}
        #: The part that text is being added to, of the last item.
        self._part: Json | None = None
        self._numbers, self._unsent = itertools.count(), bytearray()
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)

    @property
    def is_complete(self) -> bool:
        return bool(self._response["status"] != "in_progress")

    def add(self, event: Chunk) -> None:
        result = event.result
        assert result is not None
        self.stream(Chunk(result.text, [], result, result.reasoning, logprobs=result.logprobs))

    def whole(self) -> Json:
        return self._response

    def stream(self, event: Chunk) -> bytes:
        if event.reasoning:
            self._write("reasoning_text", event.reasoning)
        if event.text or event.logprobs:
            logprobs = logprob_entries(event.logprobs or [], self._token_bytes)
            self._write("output_text", event.text, logprobs=logprobs)
        if event.result:
            self._finish(event.result)
        return self._take_unsent()

    def stream_failure(self, error: ApiError) -> bytes:
        # The official clients raise for the nested form, and their types describe the flat one.
        self._emit("error", code=error.code, message=str(error), param=error.param, **error.body())
        failure = {"code": "server_error", "message": str(error)}
        self._response |= {"status": "failed", "error": failure, "store": False}
        self._emit("response.failed", response=self._response)
        return self._take_unsent()

    def _write(self, kind: str, text: str, **logprobs: list[Json]) -> None:
        if self._part is None or self._part["type"] != kind:
            self._open_part(kind)
        assert self._part is not None
        self._part["text"] += text
        for key, entries in logprobs.items():
            self._part[key] += entries
        self._emit_of_part(f"{kind}.delta", delta=text, **logprobs)

    def _open_part(self, kind: str) -> None:
        self._close_part("completed")
        part: Json = {"type": kind, "text": ""}
        if kind == "reasoning_text":
            self._open_item("rs", {"type": "reasoning", "summary": [], "content": []})
        else:
            self._open_item("msg", {"type": "message", "role": "assistant", "content": []})
            part |= {"annotations": [], "logprobs": []}
        self._items[-1]["content"].append(part)
        self._part = part
        self._emit_of_part("content_part.added", part=part)

    def _close_part(self, status: str) -> None:
        if part := self._part:
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit_of_part(f"{part['type']}.done", **whole)
            self._emit_of_part("content_part.done", part=part)
            self._part = None
            self._close_item(status)

    def _open_item(self, id_prefix: str, item: Json) -> None:
        self._items.append({"id": _new_id(id_prefix), "status": "in_progress"} | item)
        self._emit_item("added")

    def _close_item(self, status: str) -> None:
        self._items[-1]["status"] = status
        self._emit_item("done")

    def _add_call(self, call: Json) -> None:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        opened = {"type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
        self._open_item("fc", opened)
        self._items[-1]["arguments"] = arguments
        self._emit_of_item("function_call_arguments.delta", delta=arguments)
        self._emit_of_item("function_call_arguments.done", name=name, arguments=arguments)
        self._close_item("completed")

    def _finish(self, result: Result) -> None:
        is_cut = result.finish_reason == "length"
        status, message = "incomplete" if is_cut else "completed", message_of(result)
        has_answer = result.tool_calls or any(item["type"] == "message" for item in self._items)
        if not (has_answer or (is_cut and self._items)):
            self._open_part("output_text")
        self._close_part(status)
        for call in message.get("tool_calls", ()):
            self._add_call(call)
        reasoning_tokens = self._generation.reasoning_tokens if result.reasoning else 0
        self._response |= {
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "store": self._store(self._response["id"], message),
            "usage": {
                "input_tokens": result.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": result.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": result.new_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": result.prompt_tokens + result.new_tokens,
            },
            "edgespec": figures(result),
        }
        self._emit(f"response.{status}", response=self._response)

    def _emit_item(self, change: str) -> None:
        index = len(self._items) - 1
        self._emit(f"response.output_item.{change}", output_index=index, item=self._items[index])

    def _emit_of_item(self, name: str, /, **fields: object) -> None:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        self._emit(f"response.{name}", **place, **fields)

    def _emit_of_part(self, name: str, /, **fields: object) -> None:
        self._emit_of_item(name, content_index=0, **fields)

    def _emit(self, kind: str, /, **fields: object) -> None:
        """At once, since what it shows will change."""
        if self.streams:
            data = json.dumps({"type": kind, "sequence_number": next(self._numbers)} | fields)
            self._unsent += format_sse_event(data_str=data, event=kind)

    def _take_unsent(self) -> bytes:
        unsent, self._unsent = self._unsent, bytearray()
        return bytes(unsent)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
