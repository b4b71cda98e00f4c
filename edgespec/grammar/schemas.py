"""A user's JSON Schema, in a form that llguidance enforces rightly and survives."""

import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgespec.errors import SchemaError

MOST_SCHEMA_BYTES = 256 << 10

# Fixed spacing is forced, and so is drafted for free. No schema may turn the strictness off.
_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "lenient": False,
    "coerce_one_of": False,
}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
# llguidance keeps numbers as floats.
_EXACT_INTEGERS = 2**53
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
_TRIAL = Path(__file__).with_name("trial.py")
_TRIAL_TIMEOUT_S = 20


def schema_rule(
    name: str, schema: Mapping[str, Any], *, tool: str | None = None, strict: bool = True
) -> str:
    """Lark rules, of which `name` matches the JSON value and the others begin with `name`."""
    is_whole = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    closed = {"additionalProperties": False} if tool is not None and is_whole else {}
    return f"{name}: %json {schema_text({**closed, **schema})}"


def schema_text(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps({**_mended(schema), "x-guidance": _OPTIONS}, allow_nan=False)
    except SchemaError:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise SchemaError("The schema is not JSON; give a JSON Schema object.") from error


def check_affordable(rules: list[str]) -> None:
    if (size := sum(map(len, rules))) > MOST_SCHEMA_BYTES:
        raise SchemaError(
            f"The schemas have {size} bytes, and the limit is {MOST_SCHEMA_BYTES}; shorten them."
        )
    _try_in_a_child(json.dumps(rules))


@functools.lru_cache(64)
def _try_in_a_child(lines: str) -> None:
    """A long chain of references overflows llguidance's stack, and some schemas take it minutes."""
    command = [sys.executable, "-S", "-c", _TRIAL.read_text(), *sys.path]
    try:
        done = subprocess.run(
            command, input=lines.encode(), capture_output=True, timeout=_TRIAL_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        done = None
    if done is None or done.returncode:
        raise SchemaError("The schema takes too much time or memory to compile; simplify it.")


def _mended(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_mended(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    schema = dict(node)
    for key, value in node.items():
        if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            schema[key] = {name: _mended(inner) for name, inner in value.items()}
        elif key not in _DATA:
            schema[key] = _mended(value)
        elif key in ("const", "enum"):
            json.loads(json.dumps(value), parse_int=lambda digits: _exact(int(digits)))
    _close_bounds(schema)
    return schema


def _close_bounds(schema: dict[str, Any]) -> None:
    """Exclusive bounds move inwards by a millionth.

    llguidance lets 0 into (0, 0.5], and 0.99999999999999999 is 1 to whoever parses it.
    """
    keys = [key for closed, opened, _ in _BOUNDS for key in (closed, opened)]
    given = {key: schema[key] for key in keys if type(schema.get(key)) in (int, float)}
    width = max(given.values(), default=0) - min(given.values(), default=0)
    for closed, opened, inwards in _BOUNDS:
        bounds = [given[closed]] if closed in given else []
        if opened in given:
            bound = schema.pop(opened)
            step = min(max(1e-6 * min(width or 1, 1), abs(bound) * 1e-12), 1)
            bounds.append(float(f"{bound + inwards * step:.16g}"))
        if bounds:
            tightest = max(inwards * bound for bound in [*bounds, -inwards * _EXACT_INTEGERS])
            schema[closed] = _exact(inwards * tightest)


def _exact(number: float) -> float:
    if abs(number) > _EXACT_INTEGERS:
        raise SchemaError("The schema demands a number beyond 2^53; make it a string.")
    return number
