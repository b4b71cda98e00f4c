"""For a template that has no spelling of calls: the prompt teaches the model this one."""

from collections.abc import Mapping, Sequence
from typing import Any

from edgespec.text.formats.base import Call, CallFormat, as_json
from edgespec.text.formats.json_calls import JsonCalls
from edgespec.text.history import Turn

FALLBACK = JsonCalls(("<tool_call>",), ("</tool_call>",), closing="]</tool_call>")


def retell(calls: Sequence[Call]) -> str:
    """Earlier calls, where no more may be made: markup would only be imitated."""
    return " ".join(f"I called {call['name']} with {as_json(call['arguments'])}." for call in calls)


def result_from_user(result: Turn) -> Turn:
    text = f"Result of {result.get('name', 'the call')}: {result['content']}"
    return {"role": "user", "content": text}


def with_results_from_user(turns: list[Turn]) -> list[Turn]:
    """A model that knows no role for results, or is not told to go on, repeats its call."""
    told = []
    for turn, later in zip(turns, [*turns[1:], {"role": "assistant"}], strict=True):
        told.append(result_from_user(turn) if turn["role"] == "tool" else turn)
        if (turn["role"], later["role"]) == ("tool", "assistant"):
            told[-1]["content"] += "\nNow answer me in words, or call another function."
    return told


def describe_tools(tools: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    """For the system message."""
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = {"name": "function_name", "arguments": {"argument": "value"}, "id": "123456789"}
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        f"To call one, answer exactly in this form:\n{form.write([example])}"
    )
