"""What the formats share that write a call as a JSON object with a name and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.text.formats.base import (
    SAMPLE_ARGUMENTS,
    SAMPLE_NAME,
    Admits,
    Call,
    CallFormat,
    Rules,
    as_json,
    json_end,
    one_of,
)
from edgespec.text.tools import Tool, ToolCall

#: A regular expression for the sample call, up to its closing brace.
SAMPLE_OBJECT = rf'\{{\s*"name":\s*"{SAMPLE_NAME}",\s*"arguments":\s*{SAMPLE_ARGUMENTS}\s*'
_HEAD = r'\{"name": "([^"]+)", "arguments": '


@dataclass(frozen=True)
class JsonCalls(CallFormat):
    """Calls are a marker, `opening`, the objects with `between` them, and `closing`."""

    markers: tuple[str, ...] = ()
    markup: tuple[str, ...] = ()
    opening: str = "["
    between: str = ", "
    closing: str = "]"
    #: Lark, for what may follow the arguments in an object.
    extra: str = ""

    def write(self, calls: Sequence[Call]) -> str:
        objects = (as_json({key: call[key] for key in ("name", "arguments")}) for call in calls)
        return f"{self.markers[0]}{self.opening}{self.between.join(objects)}{self.closing}"

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            head = as_json(f'{{"name": "{tool.name}", "arguments": ')
            return f'{head} {rules.value(tool, tool.schema)} {self.extra} "}}"'

        call = rules.define("call", one_of([one(tool) for tool in tools]))
        more = f"({rules.literal(self.between)} {call})*" if parallel else ""
        if parallel and self.between.startswith(self.closing):
            # The lexer does not go back, so the closing must be one lexeme in both places.
            closing = rules.literal(self.closing)
            rest = rules.literal(self.between.removeprefix(self.closing))
            return f"{rules.literal(self.opening)} {call} {closing} ({rest} {call} {closing})*"
        return f"{rules.literal(self.opening)} {call} {more} {rules.literal(self.closing)}"

    def read(self, text: str, tools: Sequence[Tool], admits: Admits) -> list[ToolCall]:
        return read_calls(text, _HEAD)


def read_calls(text: str, head: str) -> list[ToolCall]:
    """`head` is a regular expression whose group is the name. The arguments follow it."""
    calls, end, pattern = [], 0, re.compile(head)
    while (found := pattern.search(text, end)) and (stop := json_end(text, found.end())):
        calls.append(ToolCall(found[1], text[found.end() : stop]))
        end = stop
    return calls
