"""Reading stored JSON that may be damaged. Every fault is a ValueError."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any

# Larger numbers would overflow in NumPy, or in sums and products of them.
_LARGEST = 2**64


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def as_type(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as the annotated type `kind`. The error names the key at fault."""
    if type(value) is kind or (kind is float and type(value) is int):
        if kind in (int, float) and not abs(value) < _LARGEST:
            raise ValueError(f"'{key}' has an impossible value")
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else as_type(arguments[0], value, key)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints_of(kind).items()
        return kind(**{n: as_type(t, value.get(n), f"{key}.{n}".lstrip(".")) for n, t in hints})
    if origin is list and isinstance(value, list):
        return [as_type(arguments[0], item, key) for item in value]
    if origin is dict and isinstance(value, dict):
        return {name: as_type(arguments[1], item, key) for name, item in value.items()}
    raise ValueError(f"'{key}' is missing or has the wrong type")


_hints_of = functools.cache(typing.get_type_hints)
