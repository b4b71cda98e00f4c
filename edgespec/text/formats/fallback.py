"""For a template that has no spelling of calls: the prompt teaches the model this one."""

from collections.abc import Mapping, Sequence
from typing import Any

from edgespec.text.formats.base import Call, CallFormat, as_json
from edgespec.text.formats.json_calls import JsonCalls

FALLBACK = JsonCalls(("<tool_call>",), ("</tool_call>",), closing="]</tool_call>")


def retell(calls: Sequence[Call]) -> str:
    """Earlier calls, where no more may be made: markup would only be imitated."""
    return " ".join(f"I called {call['name']} with {as_json(call['arguments'])}." for call in calls)


def describe_tools(tools: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    """For the system message."""
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = {"name": "function_name", "arguments": {"argument": "value"}, "id": "123456789"}
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        f"To call one, answer exactly in this form:\n{form.write([example])}"
    )
