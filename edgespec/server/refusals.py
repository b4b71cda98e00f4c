"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

from edgespec.errors import (
    ImageError,
    OptionError,
    PromptError,
    PromptTooLongError,
    SchemaError,
    TooManyImagesError,
)
from edgespec.server.logs import log_refusal

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Fields of llama.cpp and of older vLLM, and what does the same here.
_OTHER_NAMES = {
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "json_schema": "structured_outputs.json",
    "grammar": "structured_outputs.grammar",
    "guided_json": "structured_outputs.json",
    "guided_regex": "structured_outputs.regex",
    "guided_choice": "structured_outputs.choice",
    "guided_grammar": "structured_outputs.grammar",
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @staticmethod
    def of(error: OptionError | PromptError) -> "ApiError":
        codes = {
            PromptTooLongError: "context_length_exceeded",
            SchemaError: "invalid_schema",
            ImageError: "invalid_image",
            TooManyImagesError: "too_many_images",
        }
        return ApiError(400, codes.get(type(error), "invalid_value"), str(error))

    @staticmethod
    def of_fields(faults: Sequence[Mapping[str, Any]]) -> "ApiError":
        """From pydantic's. Of a union's alternatives, the one that got furthest says most."""
        own = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
        # Of an object with another `type`, the other fields say nothing.
        misfits = {fault["loc"][:-1] for fault in own if _is_wrong_tag(fault)}
        telling = (f for f in own if _is_wrong_tag(f) or not _is_within(f["loc"], misfits))
        fault = max(telling, key=_progress)
        path = [str(part) for part in fault["loc"]]
        is_unknown = fault["type"] == "extra_forbidden"
        # A union's alternatives are in the path too, under their classes' names.
        fields = [
            part
            for depth, part in enumerate(path, 1)
            if (is_unknown and depth == len(path)) or not (part[:1].isupper() or part == "str")
        ]
        name = ".".join(part for part in fields if part.replace("_", "").isalnum())[:200] or "body"
        if is_unknown:
            remedy = f"use {_OTHER_NAMES[name]}" if name in _OTHER_NAMES else "leave it out"
            code, message = "unsupported_parameter", f"{name} is not supported; {remedy}."
        else:
            code, message = "invalid_value", f"{name} is not valid ({fault['msg']}); correct it."
        return ApiError(400, code, message, path[0][:200] if path else None)

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        """Also logs the refusal."""
        log_refusal(self.code, self.status)
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            503: {"Retry-After": "2"},
        }.get(self.status, {})
        # The official clients would otherwise run into the same deadline or failure twice more.
        if self.status not in (429, 503) and self.code != "slow_body":
            headers["X-Should-Retry"] = "false"
        return json_response(self.body(), self.status, headers)


def _is_wrong_tag(fault: Mapping[str, Any]) -> bool:
    return bool(fault["type"] == "literal_error" and fault["loc"][-1:] == ("type",))


def _is_within(place: tuple[Any, ...], objects: set[tuple[Any, ...]]) -> bool:
    return any(place[:length] in objects for length in range(len(place)))


def _progress(fault: Mapping[str, Any]) -> tuple[bool, int, bool, bool, list[int]]:
    """A list is too long only once all the items that it may have did fit."""
    kind, place = fault["type"], fault["loc"]
    indices = [part for part in place if isinstance(part, int)]
    is_of_its_kind = not kind.endswith("_type")
    return kind == "too_long", len(place), not _is_wrong_tag(fault), is_of_its_kind, indices


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(json.dumps(body), status, headers, media_type="application/json")
