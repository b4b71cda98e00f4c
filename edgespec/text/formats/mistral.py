"""Mistral from Small 3.2 on: [TOOL_CALLS]name[ARGS]{...}, in some with [CALL_ID] and an id."""

import re
from collections.abc import Sequence

from edgespec.text.formats.base import (
    SAMPLE_ARGUMENTS,
    SAMPLE_ID,
    SAMPLE_NAME,
    Admits,
    Call,
    CallFormat,
    Rules,
    Sample,
    as_json,
    one_of,
)
from edgespec.text.formats.json_calls import read_calls
from edgespec.text.tools import Tool, ToolCall

_START, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def detect(sample: Sample) -> CallFormat | None:
    pattern = rf"\[TOOL_CALLS\]{SAMPLE_NAME}(\[CALL_ID\]{SAMPLE_ID})?\[ARGS\]{SAMPLE_ARGUMENTS}"
    if found := re.match(pattern, sample.call):
        return _Mistral(has_ids=bool(found[1]))
    if _START in sample.instructions and _ARGUMENTS in sample.instructions:
        return _Mistral(has_ids=_ID in sample.instructions)
    return None


class _Mistral(CallFormat):
    markers, markup = (_START,), (_ID, _ARGUMENTS)

    def __init__(self, *, has_ids: bool) -> None:
        self._has_ids = has_ids

    def write(self, calls: Sequence[Call]) -> str:
        def one(call: Call) -> str:
            identity = _ID + call["id"] if self._has_ids else ""
            return f"{_START}{call['name']}{identity}{_ARGUMENTS}{as_json(call['arguments'])}"

        return "".join(map(one, calls))

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        # Templates write the id that the caller gave. A model need not make one up.
        identity = f"({rules.literal(_ID)} /[A-Za-z0-9]{{9}}/)?" if self._has_ids else ""
        middle = f"{identity} {rules.literal(_ARGUMENTS)}"
        ways = [f"{as_json(tool.name)} {middle} {rules.value(tool, tool.schema)}" for tool in tools]
        call = rules.define("call", one_of(ways))
        return f"{call} ({rules.literal(_START)} {call})*" if parallel else call

    def read(self, text: str, tools: Sequence[Tool], admits: Admits) -> list[ToolCall]:
        return read_calls(text, r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")
