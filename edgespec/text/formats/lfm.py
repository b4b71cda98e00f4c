"""LFM2 and LFM2.5: a Python list of calls, between <|tool_call_start|> and <|tool_call_end|>."""

import re
from collections.abc import Mapping, Sequence

from edgespec.text.formats.base import (
    SAMPLE_KEY,
    SAMPLE_NAME,
    SAMPLE_VALUE,
    Admits,
    Call,
    CallFormat,
    Rules,
    Sample,
    as_json,
    one_of,
)
from edgespec.text.formats.literals import LiteralReader, python_string
from edgespec.text.tools import Tool, ToolCall

_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"
# Most of the templates render no calls and describe none. This is how they list the tools.
_LIST_OF_TOOLS = re.compile(r"List of tools: (<\|tool_list_start\|>)?\[")
_IN_JSON = {"\\'": "'", '"': '\\"', "\n": "\\n", "\t": "\\t"}


def _string_as_json(found: re.Match[str]) -> str:
    body = re.sub(r'\\.|["\n\t]', lambda odd: _IN_JSON.get(odd[0], odd[0]), found[0][1:-1])
    return f'"{body}"'


_READER = LiteralReader(
    head=re.compile(r"(?:\[|, )([\w.-]+)(?=\()"),
    string=re.compile("|".join(rf"{q}[^{q}\\]*(?:\\.[^{q}\\]*)*{q}" for q in "'\"")),
    string_as_json=_string_as_json,
)


def detect(sample: Sample) -> CallFormat | None:
    call = rf"""\[{SAMPLE_NAME}\({SAMPLE_KEY}=(['"]){SAMPLE_VALUE}\1\)\]"""
    if found := re.match(re.escape(_START) + call + re.escape(_END), sample.call):
        return _Lfm(found[1])
    return _Lfm('"') if _LIST_OF_TOOLS.search(sample.instructions) else None


class _Lfm(CallFormat):
    markers, markup = (_START,), (_END,)

    def __init__(self, quote: str) -> None:
        self._quote = quote

    def write(self, calls: Sequence[Call]) -> str:
        def one(call: Call) -> str:
            given = call["arguments"]
            if isinstance(given, Mapping):
                given = ", ".join(f"{key}={self._written(value)}" for key, value in given.items())
            return f"{call['name']}({given})"

        return f"{_START}[{', '.join(map(one, calls))}]{_END}"

    def is_garbled_by_template(self, arguments: Mapping[str, object]) -> bool:
        # They put quotes around a string, and escape nothing in it.
        texts = (value for value in arguments.values() if isinstance(value, str))
        return any(self._quote in text or "\\" in text for text in texts)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        ways = [f"{as_json(t.name)} {rules.value(t, t.schema, 'python')}" for t in tools]
        call = rules.define("call", one_of(ways))
        more = f'(", " {call})*' if parallel else ""
        return f'"[" {call} {more} "]" {rules.literal(_END)}'

    def read(self, text: str, tools: Sequence[Tool], admits: Admits) -> list[ToolCall]:
        return _READER.calls(text)

    def _written(self, value: object) -> str:
        if isinstance(value, str):
            return python_string(value, self._quote)
        return as_json(value) if isinstance(value, Mapping) else str(value)
