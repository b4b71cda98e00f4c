"""Llama 3: the answer is one JSON object with a name and parameters, and has no marker."""

import re
from collections.abc import Sequence

from edgespec.text.formats.base import (
    SAMPLE_ARGUMENTS,
    SAMPLE_NAME,
    Admits,
    Call,
    CallFormat,
    Rules,
    Sample,
    UnmarkedFormat,
    as_json,
    one_of,
)
from edgespec.text.formats.json_calls import read_calls
from edgespec.text.tools import Tool, ToolCall

_LONGEST_NAME = 64
_GAP = r"[ \t\r\n]*"
# These models often copy the type, and the indentation, from the list of tools.
_TYPE = ('"type"', ":", '"function"', ",")


def detect(sample: Sample) -> CallFormat | None:
    head = r'\{\s*"name":\s*%s,\s*"parameters":\s*'
    rendered = r"(<\|python_tag\|>)?" + head % f'"{SAMPLE_NAME}"' + SAMPLE_ARGUMENTS
    # The sample's own name can only be in the list of tools.
    is_described = re.search(
        r"(?<![>\]])" + head % f"(?![^,]*{SAMPLE_NAME})[^,]+", sample.instructions
    )
    return _Llama() if re.match(rendered, sample.call) or is_described else None


class _Llama(UnmarkedFormat):
    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(as_json({"name": c["name"], "parameters": c["arguments"]}) for c in calls)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            # The lexer does not go back, so these are the lexemes of an answer under a schema.
            pieces = ["{", '"name"', ": ", f'"{tool.name}"', ", ", '"parameters"', ": "]
            return f'{" ".join(map(as_json, pieces))} {rules.value(tool, tool.schema)} "}}"'

        return one_of([one(tool) for tool in tools])

    def head(self, name: str) -> str:
        # A name from the history may be anything.
        name = re.sub(r"[^A-Za-z0-9_-]", lambda odd: rf"\U{ord(odd[0]):08x}", name[:_LONGEST_NAME])
        words = [rf'\{{{_GAP}(?:{_GAP.join(_TYPE)}{_GAP})?"name"', ":", f'"{name}"', ","]
        return _GAP.join([*words, '"(?:parameters|arguments)"', ":"])

    def may_become_call(self, text: str, tools: Sequence[Tool]) -> bool:
        start = "".join(text.split()).replace("{" + "".join(_TYPE), "{", 1)
        heads = [
            f'{{"name":"{tool.name}","{key}":'
            for tool in tools
            for key in ("parameters", "arguments")
        ]
        return any(head.startswith(start) for head in ["{" + "".join(_TYPE), *heads])

    def grammar_behind_head(self, rules: Rules, tool: Tool) -> str:
        return f'" "? {rules.value(tool, tool.schema)} "}}"'

    def read(self, text: str, tools: Sequence[Tool], admits: Admits) -> list[ToolCall]:
        return read_calls(text, r'"name"\s*:\s*"([^"]+)"\s*,\s*"\w+"\s*: ?')[:1]
