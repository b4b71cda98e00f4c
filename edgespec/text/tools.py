"""Tools in OpenAI's format, and which of them may be called."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgespec.errors import OptionError

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


@dataclass(frozen=True)
class Tool:
    name: str
    #: Of the arguments.
    schema: Mapping[str, Any]
    #: As it was given, for the prompt.
    description: Mapping[str, Any]
    #: Whether a keyword that cannot be enforced is refused.
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool]
    #: Those that may be called.
    allowed: Sequence[Tool]
    required: bool
    parallel: bool

    @property
    def shown(self) -> list[Mapping[str, Any]]:
        """In the prompt. A model that may call none answers better for not seeing them."""
        return [tool.description for tool in self.tools if self.allowed]


@dataclass(frozen=True)
class ToolCall:
    name: str
    #: As JSON text.
    arguments: str


def resolve_tools(tools: object, choice: object, parallel: object) -> ToolUse | None:
    """None if the request says nothing of tools."""
    if not isinstance(tools, Sequence | None) or isinstance(tools, str | bytes):
        raise OptionError("tools is not a list; give a list of functions, in OpenAI's format.")
    if not isinstance(parallel, bool):
        raise OptionError(f"parallel_tool_calls is {parallel!r}; give True or False.")
    checked = [_tool(tool, index) for index, tool in enumerate(tools or ())]
    names = [tool.name for tool in checked]
    if len(set(names)) < len(names):
        raise OptionError("Two tools have the same name; give each its own.")
    if choice in (None, "auto"):
        return ToolUse(checked, checked, False, parallel) if checked else None
    if choice == "none":
        return ToolUse(checked, [], False, parallel)
    kind = _field(choice, "type")
    mode: object
    if choice == "required":
        mode, chosen = choice, list[object](names)
    elif kind == "allowed_tools":
        mode, listed = (
            _field(choice, "allowed_tools", "mode"),
            _field(choice, "allowed_tools", "tools"),
        )
        listed = listed if isinstance(listed, Sequence) else ()
        chosen = [_field(tool, "function", "name") for tool in listed]
    else:
        mode, chosen, parallel = "required", [_field(choice, "function", "name")], False
    if not (mode == "auto" or (mode == "required" and chosen)) or any(
        name not in names for name in chosen
    ):
        raise OptionError(
            "tool_choice names no tool, or one that is not given; use auto, none, required with "
            'some tools, allowed_tools, or {"type": "function", "function": {"name": ...}}.'
        )
    allowed = [tool for tool in checked if tool.name in chosen]
    return ToolUse(checked, allowed, mode == "required", parallel)


def _field(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _tool(given: object, index: int) -> Tool:
    function = given.get("function") if isinstance(given, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name, str) or not _NAME.fullmatch(name):
        raise OptionError(
            f'Tool {index} has no valid name; write it as {{"type": "function", "function": '
            '{"name": ...}}, with up to 64 letters, digits, dots, dashes and underscores.'
        )
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if not isinstance(schema, Mapping) or not _may_be_object(schema.get("type")):
        raise OptionError(f"The parameters of {name} are not an object's schema; give one.")
    shown = {key: value for key, value in function.items() if key != "strict" and value is not None}
    description = {"type": "function", "function": shown}
    return Tool(name, {**schema, "type": "object"}, description, bool(function.get("strict")))


def _may_be_object(kind: object) -> bool:
    return kind in (None, "object") or (isinstance(kind, list) and "object" in kind)
