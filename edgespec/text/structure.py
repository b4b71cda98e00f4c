"""vLLM's `structured_outputs`: what an answer must follow, if that is not only JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgespec.errors import OptionError, SchemaError, first_line
from edgespec.text.formats.base import Schema

_KINDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(frozen=True)
class TextRule:
    #: regex, choice or grammar.
    kind: str
    #: One, unless they are choices.
    texts: tuple[str, ...]


Structure = Schema | TextRule


def resolve_structure(outputs: Mapping[str, Any]) -> Structure | None:
    given = {key: v for key, v in outputs.items() if v is not None and v is not False}
    if not given:
        return None
    if len(given) > 1 or not given.keys() <= set(_KINDS):
        raise OptionError(
            f"structured_outputs has {' and '.join(map(str, given))[:200]}; "
            f"give one of {', '.join(_KINDS)}."
        )
    ((kind, value),) = given.items()
    if kind == "json_object":
        return {"type": "object"}
    if kind == "json":
        return _schema(value)
    if kind != "choice":
        if not isinstance(value, str):
            raise OptionError(f"The {kind} is of type {type(value).__name__}; give a string.")
        return TextRule(kind, (value,))
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    if not (is_list and value and all(isinstance(text, str) for text in value)):
        raise OptionError("choice is not a list of strings; give one or more.")
    return TextRule(kind, tuple(value))


def _schema(value: object) -> Schema:
    try:
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"The schema is not JSON ({first_line(error)}); correct it.") from error
    if not isinstance(schema, Mapping):
        raise SchemaError("The schema is not an object; give a JSON Schema.")
    return schema
