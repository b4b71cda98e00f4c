"""What the target is asked when the user has no prompts. The patterns are model-written."""

import functools
import json
import random
import string
from pathlib import Path

from edgespec.priming.dialogues import PATTERNS

_OWN_PATTERNS = Path(__file__).with_name("patterns.json")


def fill(kind: str, chance: random.Random, text: str = "") -> str:
    """A random pattern of this kind, filled in. A `reading` is about `text`."""
    if kind == "text":
        return text
    if kind == "n":
        return str(chance.randint(2, chance.choice([9, 9, 30, 90])))
    pieces = string.Formatter().parse(chance.choice(_patterns()[kind]))
    return "".join(words + (fill(name, chance, text) if name else "") for words, name, *_ in pieces)


@functools.cache
def _patterns() -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for choices in (*json.loads(PATTERNS.read_bytes()), json.loads(_OWN_PATTERNS.read_bytes())):
        for kind, some in choices.items():
            patterns.setdefault(kind, []).extend(some)
    return patterns
