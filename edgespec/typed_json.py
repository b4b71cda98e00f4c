"""Reading stored JSON that may be damaged. Every fault is a ValueError."""

import json
import re
from typing import Any

import msgspec

# Larger numbers would overflow in NumPy, or in sums and products of them.
_LARGEST = 2**64


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def as_type(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as the annotated type `kind`. The error names the key at fault."""
    _check_numbers(value, key)
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        path = re.findall(r"\.(\w+)", str(error).partition(" - at ")[2])
        missing = re.findall(r"missing required field `(\w+)`", str(error))
        at_fault = ".".join([key, *path, *missing]).strip(".")
        raise ValueError(f"'{at_fault}' is missing or has the wrong type") from error


def _check_numbers(value: object, key: str) -> None:
    """Without recursion, since the value may be nested as deeply as the parser allows."""
    unchecked = [(key, value)]
    for name, item in unchecked:
        if isinstance(item, int | float) and not abs(item) < _LARGEST:
            raise ValueError(f"'{name.lstrip('.')}' has an impossible value")
        if isinstance(item, dict):
            unchecked += ((f"{name}.{inner}", each) for inner, each in item.items())
        elif isinstance(item, list):
            unchecked += ((name, each) for each in item)
