"""`warm_prompts`: a JSON file of system prompts and tools, computed before the first request."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from edgespec.errors import DataError, OptionError, PromptError, first_line
from edgespec.model import Model
from edgespec.server.refusals import ApiError
from edgespec.server.routes.chat import ChatRequest
from edgespec.storage.text import read_text
from edgespec.typed_json import parse_json

MOST_WARM_PROMPTS = 64
_KEYS = ("system", "messages", "tools", "chat_template_kwargs", "reasoning_effort")


def read_warm_prompts(path: Path) -> list[ChatRequest]:
    """As requests, so that they are rendered exactly as requests are. Raises OptionError."""
    try:
        given = parse_json(read_text(path))
    except DataError as error:
        raise OptionError(f"warm_prompts: {error}") from error
    except ValueError as error:
        message = f"warm_prompts: {path} is not JSON ({first_line(error)}); correct it."
        raise OptionError(message) from error
    entries = given if isinstance(given, list) else [given]
    if len(entries) > MOST_WARM_PROMPTS:
        raise OptionError(
            f"warm_prompts: {path} has {len(entries)} prompts; list at most {MOST_WARM_PROMPTS}."
        )
    return [_request(entry, _place(path, index)) for index, entry in enumerate(entries)]


def warm(model: Model, path: Path, requests: list[ChatRequest]) -> int:
    """Returns the number of tokens. Raises OptionError."""
    tokens = 0
    for index, request in enumerate(requests):
        with _naming(path, index):
            tokens += model.warm(request.turns()[:-1], **request.keywords())
    return tokens


def check_warm_prompts(model: Model, path: Path) -> None:
    """Raises the OptionError that would end a start, and computes nothing."""
    for index, request in enumerate(read_warm_prompts(path)):
        with _naming(path, index):
            model.input_processor.start_of_prompts(request.turns()[:-1], request.keywords())


@contextlib.contextmanager
def _naming(path: Path, index: int) -> Iterator[None]:
    try:
        yield
    except (OptionError, PromptError) as error:
        raise OptionError(f"{_place(path, index)}: {error}") from error


def _place(path: Path, index: int) -> str:
    return f"warm_prompts: prompt {index + 1} of {path}"


def _request(entry: Any, place: str) -> ChatRequest:
    if not isinstance(entry, dict) or not isinstance(entry.get("messages", []), list):
        raise OptionError(f'{place} is not valid; write it as {{"system": "...", "tools": [...]}}.')
    if unknown := [key for key in entry if key not in _KEYS]:
        raise OptionError(f"{place} has the key {unknown[0][:50]!r}; use {', '.join(_KEYS)}.")
    fields = dict(entry)
    system = fields.pop("system", None)
    if not isinstance(system, str | None):
        raise OptionError(f"{place}: system is not text; give a string.")
    first = [] if system is None else [{"role": "system", "content": system}]
    messages = [*first, *fields.get("messages", []), {"role": "user", "content": ""}]
    try:
        return ChatRequest.model_validate(fields | {"messages": messages})
    except ValidationError as error:
        raise OptionError(f"{place}: {ApiError.of_fields(error.errors())}") from error
