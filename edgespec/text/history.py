"""Messages as any client writes them, in one form."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from edgespec.errors import PromptError
from edgespec.text.image_parts import ImagePart

Turn = dict[str, Any]

_ROLES = {"developer": "system", "function": "tool"}
_TEXT_KEYS = ("text", "refusal")
# As vLLM and OpenRouter, and as Ollama, name it.
_REASONING_KEYS = ("reasoning", "thinking")


def normalised(messages: Sequence[object]) -> list[Turn]:
    """Contents are strings, arguments are objects, and calls and results have names and ids."""
    turns = [_turn(message, index) for index, message in enumerate(messages)]
    unanswered: list[Turn] = []
    for index, turn in enumerate(turns):
        if "tool_calls" in turn:
            unanswered = list(turn["tool_calls"])
            for place, call in enumerate(unanswered):
                call.setdefault("id", f"c{index:05}{place:03}")
        elif turn["role"] == "tool" and unanswered:
            call = max(unanswered, key=lambda call: _match(call, turn))
            unanswered.remove(call)
            turn.setdefault("tool_call_id", call["id"])
            turn.setdefault("name", call["function"]["name"])
    return turns


def _match(call: Turn, result: Turn) -> tuple[bool, bool]:
    return call["id"] == result.get("tool_call_id"), call["function"]["name"] == result.get("name")


def _turn(message: object, index: int) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(
            f'Message {index} has no role; write it as {{"role": "user", "content": "..."}}.'
        )
    turn = {key: value for key, value in message.items() if value is not None}
    turn["role"] = _ROLES.get(turn["role"], turn["role"])
    refusal = turn.pop("refusal", "")
    content = turn.get("content", "")
    turn["content"] = _text(refusal if content == "" else content, turn["role"], index)
    for key in _REASONING_KEYS:
        if isinstance(turn.get(key), str):
            turn.setdefault("reasoning_content", turn[key])
    # Templates take the mere key for a call.
    calls, single = turn.pop("tool_calls", []), turn.pop("function_call", None)
    if not isinstance(calls, list | tuple):
        raise PromptError(f"The tool_calls of message {index} are not a list; give one.")
    if calls := calls or ([single] if single else []):
        turn["tool_calls"] = [_call(call, index) for call in calls]
    return turn


def _text(content: object, role: str, index: int) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [_part_text(part) for part in content]
        if None not in texts:
            return "".join(filter(None, texts))
    is_part = isinstance(content, list) and any(
        isinstance(part, ImagePart)
        or (isinstance(part, Mapping) and str(part.get("type")).startswith(("image", "input_")))
        for part in content
    )
    if role == "tool" and not is_part:
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            return json.dumps(content, ensure_ascii=False)
    raise PromptError(f"The content of message {index} is not text; give a string.")


def _part_text(part: object) -> str | None:
    if isinstance(part, ImagePart):
        return part.mark
    if not isinstance(part, Mapping):
        return None
    if part.get("type") in _REASONING_KEYS:
        return ""
    return next((part[key] for key in _TEXT_KEYS if isinstance(part.get(key), str)), None)


def _call(call: object, index: int) -> Turn:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PromptError(
            f"A call in message {index} has no name; write it as "
            '{"function": {"name": ..., "arguments": ...}}.'
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A model's malformed call still belongs to the history, so it is passed on as it is.
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(arguments.strip() or "{}")
            arguments = {} if parsed is None else parsed
    given = call.get("id") if isinstance(call, Mapping) else None
    identity = {"id": str(given)} if given else {}
    return identity | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
