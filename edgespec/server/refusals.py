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
        fault = max((f for f in faults if f["loc"][:1] == faults[0]["loc"][:1]), key=_progress)
        path = [str(part) for part in fault["loc"]]
        name = ".".join(part for part in path if part.replace("_", "").isalnum())[:200] or "body"
        if fault["type"] == "extra_forbidden":
            code, message = "unsupported_parameter", f"{name} is not supported; leave it out."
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


def _progress(fault: Mapping[str, Any]) -> tuple[int, bool]:
    return len(fault["loc"]), not fault["type"].endswith("_type")


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(json.dumps(body), status, headers, media_type="application/json")
