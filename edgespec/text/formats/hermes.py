"""Hermes, Qwen 2.5 and 3, Granite 4: each call is a JSON object between <tool_call> tags."""

import re

from edgespec.text.formats.base import CallFormat, Sample
from edgespec.text.formats.json_calls import SAMPLE_OBJECT, JsonCalls

_START, _END = "<tool_call>", "</tool_call>"


def detect(sample: Sample) -> CallFormat | None:
    if found := re.match(rf"{_START}(\s*){SAMPLE_OBJECT}\}}(\s*){_END}", sample.call):
        gap = re.search(rf"{_END}(\s*){_START}", sample.two_calls)
        return _spaced(found[1], found[2], gap[1] if gap else "\n")
    # Others use the same tags around what is not JSON, or around a list.
    examples = re.findall(rf"{_START}\s*([<\[{{]|\w+[(<\n])(?!/tool_call>)", sample.instructions)
    if _START in sample.instructions and set(examples) <= {"{"}:
        return _spaced("\n", "\n", "\n")
    return None


def _spaced(before: str, after: str, gap: str) -> CallFormat:
    return JsonCalls(
        (_START,), (_END,), before, f"{after}{_END}{gap}{_START}{before}", after + _END
    )
