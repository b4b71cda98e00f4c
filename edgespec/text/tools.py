"""Tools in OpenAI's format, and how a model's family spells calls of them."""

import json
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


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool]
    required: bool
    #: The only tool that may be called.
    name: str | None
    parallel: bool


@dataclass(frozen=True)
class ToolCall:
    name: str
    #: As JSON text.
    arguments: str


@dataclass(frozen=True)
class CallFormat:
    """Calls are `marker`, `opening`, JSON objects with `between` them, and `closing`."""

    marker: str
    opening: str
    between: str
    closing: str
    arguments_key: str = "arguments"
    #: Ordinary text that a model may write in place of a marker that is a special token.
    alias: str | None = None

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.marker, self.alias) if marker]

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        objects = (
            json.dumps(
                {"name": call.get("name"), self.arguments_key: call.get("arguments")},
                ensure_ascii=False,
            )
            for call in calls
        )
        return f"{self.marker}{self.opening}{self.between.join(objects)}{self.closing}"

    def read(self, text: str) -> list[ToolCall]:
        """The whole calls in text that followed the grammar, and may be cut short."""
        head = re.compile(rf'\{{"name": "([^"]+)", "{self.arguments_key}": ')
        # Numbers stay text, since Python refuses to convert a very long one.
        decoder = json.JSONDecoder(parse_int=str, parse_float=str)
        calls, end = [], 0
        while found := head.search(text, end):
            try:
                _, end = decoder.raw_decode(text, found.end())
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall(found[1], text[found.end() : end]))
        return calls


# By what shows in a template: Granite, Mistral, Qwen and Hermes, and Llama 3.
_FORMATS = {
    "<|tool_call|>": CallFormat("<|tool_call|>", "[", ", ", "]", alias="<tool_call>"),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", "[", ", ", "]"),
    "<tool_call>": CallFormat(
        "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
    ),
    '"parameters": ': CallFormat("", "", "", "", "parameters"),
}
OWN_FORMAT = CallFormat("<tool_call>", "[", ", ", "]</tool_call>")


def call_format(template: str) -> CallFormat:
    """OWN_FORMAT for a template that knows no tools, or spells calls in an unknown way."""
    if re.search(r"\btools\b", template):
        return next((form for sign, form in _FORMATS.items() if sign in template), OWN_FORMAT)
    return OWN_FORMAT


def describe_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    """For the system message, where the template has no place for tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = OWN_FORMAT.write([{"name": "function_name", "arguments": {"argument": "value"}}])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        f"To call one, answer exactly in this form:\n{example}"
    )


def resolve_tools(tools: object, choice: object, parallel: object) -> ToolUse | None:
    """None if no tool may be called."""
    if not isinstance(tools, Sequence | None) or isinstance(tools, str | bytes):
        raise OptionError("tools is not a list; give a list of functions, in OpenAI's format.")
    if not isinstance(parallel, bool):
        raise OptionError(f"parallel_tool_calls is {parallel!r}; give True or False.")
    checked = [_tool(tool, index) for index, tool in enumerate(tools or ())]
    names = [tool.name for tool in checked]
    if len(set(names)) < len(names):
        raise OptionError("Two tools have the same name; give each its own.")
    if choice == "none" or (choice in (None, "auto") and not checked):
        return None
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not checked or not (choice in (None, "auto", "required") or name in names):
        raise OptionError(
            "tool_choice names no tool that is given; use auto, none, required with some tools, "
            'or {"type": "function", "function": {"name": ...}}.'
        )
    return ToolUse(checked, choice not in (None, "auto"), name, parallel and name is None)


def _tool(given: object, index: int) -> Tool:
    function = given.get("function") if isinstance(given, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name, str) or not _NAME.fullmatch(name):
        raise OptionError(
            f'Tool {index} has no valid name; write it as {{"type": "function", "function": '
            '{"name": ...}}, with up to 64 letters, digits, dots, dashes and underscores.'
        )
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise OptionError(f"The parameters of {name} are not an object's schema; give one.")
    # Models invent arguments, and a function would refuse them.
    is_whole = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    closed = {"additionalProperties": False} if is_whole else {}
    description = {"type": "function", "function": dict(function)}
    return Tool(name, {"type": "object", **closed, **schema}, description)
