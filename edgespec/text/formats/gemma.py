"""Gemma 4: <|tool_call>call:name{key:value}<tool_call|>, with a token around each string."""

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
from edgespec.text.formats.literals import LiteralReader
from edgespec.text.tools import Tool, ToolCall

_START, _END, DELIMITER = "<|tool_call>", "<tool_call|>", '<|"|>'
_READER = LiteralReader(
    head=re.compile(rf"(?:{re.escape(_END + _START)})?call:([\w.-]+)(?=\{{)"),
    string=re.compile(f"{re.escape(DELIMITER)}(.*?){re.escape(DELIMITER)}", re.DOTALL),
    string_as_json=lambda found: as_json(found[1]),
)


def detect(sample: Sample) -> CallFormat | None:
    form, call = _Gemma(), {"name": SAMPLE_NAME, "arguments": {SAMPLE_KEY: SAMPLE_VALUE}}
    return form if sample.call.startswith(form.write([call])) else None


class _Gemma(CallFormat):
    markers, markup = (_START,), (_END, DELIMITER)

    def write(self, calls: Sequence[Call]) -> str:
        def one(call: Call) -> str:
            given = call["arguments"]
            arguments = _written(given) if isinstance(given, Mapping) else f"{{{given}}}"
            return f"{_START}call:{call['name']}{arguments}{_END}"

        return "".join(map(one, calls))

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        ways = [
            f"{as_json(f'call:{tool.name}')} {rules.value(tool, tool.schema, 'gemma')}"
            for tool in tools
        ]
        call = rules.define("call", f"{one_of(ways)} {rules.literal(_END)}")
        return f"{call} ({rules.literal(_START)} {call})*" if parallel else call

    def read(self, text: str, tools: Sequence[Tool], admits: Admits) -> list[ToolCall]:
        return _READER.calls(text)


def _written(value: object) -> str:
    if isinstance(value, str):
        return f"{DELIMITER}{value}{DELIMITER}"
    if isinstance(value, Mapping):
        keys = sorted(value, key=lambda key: str(key).lower())
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return as_json(value)
