"""Granite 3: <|tool_call|> and a JSON list."""

import re

from edgespec.text.formats.base import CallFormat, Sample
from edgespec.text.formats.json_calls import SAMPLE_OBJECT, JsonCalls

_START = "<|tool_call|>"
# Granite 3.1 writes the second, as ordinary text.
_FORMAT = JsonCalls((_START, "<tool_call>"))


def detect(sample: Sample) -> CallFormat | None:
    is_rendered = re.match(rf"{re.escape(_START)}\s*\[\s*{SAMPLE_OBJECT}\}}", sample.call)
    return _FORMAT if is_rendered or _START in sample.instructions else None
