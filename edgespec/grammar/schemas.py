"""A user's JSON Schema, as rules that llguidance enforces rightly and survives."""

import functools
import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgespec.errors import SchemaError, first_line
from edgespec.grammar.lark import TOO_COSTLY, Lark
from edgespec.grammar.notations import DELIMITER_RULE, NOTATIONS
from edgespec.grammar.values import Values
from edgespec.text.formats.base import NotationName

MOST_SCHEMA_BYTES = 256 << 10
_MOST_RULE_BYTES = 4 << 20
_WRAPPED = {"schema", "json_schema", "function", "parameters", "input_schema"}
_WRAPPER = {"type", "name", "title", "description", "strict", *_WRAPPED}
_TRIAL = Path(__file__).with_name("trial.py")
_TRIAL_TIMEOUT_S = 20
# Enough that one slow schema holds up no other, and few enough for a small board's memory.
_TRIALS = threading.Semaphore(2)


def schema_rule(
    name: str,
    schema: Mapping[str, Any],
    *,
    tool: str | None = None,
    strict: bool = True,
    notation: NotationName = "json",
) -> str:
    """Lark rules, of which `name` matches the value and the others begin with `name`.

    In the arguments of a `tool`, an object that lists its keys gets no others, since models invent
    them. A keyword that cannot be enforced is refused if `strict`, and is otherwise passed over.
    """
    try:
        text = json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError):
        rules, refusal = "", "The schema is not JSON; give a JSON Schema object."
    else:
        if len(text) > MOST_SCHEMA_BYTES:
            size = f"The schema has {len(text)} bytes, and the limit is {MOST_SCHEMA_BYTES}"
            rules, refusal = "", f"{size}; shorten it."
        else:
            rules, refusal = _rules_or_refusal(name, text, tool is not None, strict, notation)
    if refusal:
        raise SchemaError(
            f"In the tool {tool}, {refusal[0].lower()}{refusal[1:]}" if tool else refusal
        )
    return rules


def check_affordable(rules: list[str]) -> None:
    # The trial's vocabulary is the bytes, and then special tokens.
    whole = [f"{text}\n{DELIMITER_RULE}: <[256]>" for text in rules]
    if sum(map(len, rules)) > _MOST_RULE_BYTES or not _passes_in_a_child(json.dumps(whole)):
        raise SchemaError(TOO_COSTLY)


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)


@functools.lru_cache(128)
def _rules_or_refusal(
    name: str, text: str, closes: bool, strict: bool, notation: NotationName
) -> tuple[str, str]:
    """A refusal is returned, so that it is remembered too."""
    try:
        return _rules(name, _unwrapped(json.loads(text)), closes, strict, notation), ""
    except SchemaError as error:
        return "", str(error)
    except RecursionError:
        return "", TOO_COSTLY
    except (ValueError, OverflowError) as error:
        return "", f"The schema is malformed ({first_line(error)}); correct it."


def _rules(
    name: str,
    root: Any,
    closes: bool,
    strict: bool,
    notation: NotationName,
    with_conditions: bool = True,
) -> str:
    lark = Lark(name)
    outermost, inner = (kind(lark) for kind in NOTATIONS[notation])
    try:
        values = Values(
            root, lark, inner, closes=closes, strict=strict, with_conditions=with_conditions
        )
        if not (value := values.rule([root], outermost)):
            raise SchemaError("The schema admits no value; correct it.")
    except SchemaError:
        if strict or not with_conditions:
            raise
        return _rules(name, root, closes, strict, notation, with_conditions=False)
    return "\n".join([f"{name}: {value}", *lark.lines])


def _unwrapped(schema: Any) -> Any:
    """A format's or tool's wrapper would read as annotations, and nothing would be enforced."""
    while (
        isinstance(schema, dict)
        and schema.keys() <= _WRAPPER
        and schema.get("type") in (None, "json_schema", "function")
        and len(inner := [schema[key] for key in schema.keys() & _WRAPPED]) == 1
        and isinstance(inner[0], dict)
    ):
        schema = inner[0]
    return schema


@functools.lru_cache(32)
def _passes_in_a_child(rules: str) -> bool:
    """A long chain of rules overflows llguidance's stack, and some patterns take it minutes."""
    command = [sys.executable, "-S", "-c", _TRIAL.read_text(), *sys.path]
    try:
        with _TRIALS:
            done = subprocess.run(
                command, input=rules.encode(), capture_output=True, timeout=_TRIAL_TIMEOUT_S
            )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0
