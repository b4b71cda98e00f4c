"""Mistral 7B and Nemo: [TOOL_CALLS] and a JSON list."""

import re

from edgespec.text.formats.base import SAMPLE_ID, CallFormat, Sample
from edgespec.text.formats.json_calls import SAMPLE_OBJECT, JsonCalls

_START = "[TOOL_CALLS]"
# Templates write the id that the caller gave. A model need not make one up.
_ID = r'(/, "id": "[A-Za-z0-9]{9}"/)?'


def detect(sample: Sample) -> CallFormat | None:
    pattern = rf'{re.escape(_START)}(\s*)\[\s*{SAMPLE_OBJECT}(,\s*"id":\s*"{SAMPLE_ID}")?\}}'
    if found := re.match(pattern, sample.call):
        return JsonCalls((_START,), opening=f"{found[1]}[", extra=_ID if found[2] else "")
    is_described = _START in sample.instructions and "[ARGS]" not in sample.instructions
    return JsonCalls((_START,)) if is_described else None
