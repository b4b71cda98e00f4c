"""Takes a schema apart by type, for formats that do not write every value as JSON."""

import json
from collections.abc import Sequence
from typing import Any

from edgespec.errors import SchemaError
from edgespec.text.formats.base import Schema
from edgespec.text.tools import Tool

_TYPES: dict[str, type | tuple[type, ...]] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": (int, float),
    "string": str,
    "array": list,
    "object": dict,
}
_FEW_VALUES = {"null": [None], "boolean": [True, False]}
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minLength", "minimum"), ("maxLength", "maximum")
_MOST_STEPS = 2000


def branches(schema: Schema | bool, tool: Tool) -> list[Schema]:
    """Schemas with one `type` each and no union or reference on top, which together admit the same.

    A constant, a boolean and null come as an `enum`.
    """
    try:
        flat = _Flattener(tool.schema).flatten(json.loads(json.dumps(schema)))
        return [branch for whole in flat for branch in _by_type(whole)]
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        if not tool.strict:
            return _by_type({})
        raise SchemaError(
            f"The references or unions of the tool {tool.name} cannot be followed in this "
            "model's calls; simplify them, or set strict to false."
        ) from error


def _demands(schema: Schema) -> set[str]:
    """Its keywords that are not annotations or definitions."""
    return {key for key in schema if not key.startswith(("$", "x-"))} - {*_NOTES, *_DEFINITIONS}


def narrowed(part: Schema | bool, kinds: Sequence[str], root: Schema) -> Schema:
    """A part of `root` for only these types, with whatever its references point to."""
    own, reference = {"type": list(kinds), "allOf": [part]}, '"$ref": "#'
    if reference not in json.dumps(part):
        return own
    unnamed = {key: value for key, value in root.items() if key not in ("$id", "id")}
    whole = json.dumps({**own, "$defs": {"root": unnamed}})
    moved: Schema = json.loads(whole.replace(reference, f"{reference}/$defs/root"))
    return moved


class _Flattener:
    def __init__(self, root: Schema) -> None:
        self._root, self._steps = root, 0

    def flatten(self, schema: Any) -> list[dict[str, Any]]:
        if isinstance(schema, bool):
            return [{}] if schema else []
        own = dict(schema)
        if not isinstance(own.get("properties", {}), dict):
            del own["properties"]
        names = own.pop("required", None)
        if isinstance(names, list):
            own["required"] = [name for name in names if isinstance(name, str)]
        if "const" in own:
            own["enum"] = [own.pop("const")]
        factors = [self.flatten(part) for part in own.pop("allOf", ())]
        if "$ref" in own:
            factors.append(self.flatten(self._target(own.pop("$ref"))))
        for union in (own.pop(key) for key in ("anyOf", "oneOf") if key in own):
            factors.append([flat for part in union for flat in self.flatten(part)])
        demanded = _demands(own)
        products = [{key: own[key] for key in own if key in demanded}]
        for factor in factors:
            self._count(1 + len(products) * len(factor))
            products = [_both(left, right) for left in products for right in factor]
        return products

    def _target(self, reference: str) -> Any:
        self._count(1)
        document, *path = reference.split("/")
        if document != "#":
            raise ValueError(reference)
        node: Any = self._root
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
        return node

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ValueError("too many branches")


def _both(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    merged = left | right
    if "allOf" in left and "allOf" in right:
        merged["allOf"] = left["allOf"] + right["allOf"]
    for key in sorted(left.keys() & right.keys() - {"allOf"}):
        one, other = left[key], right[key]
        if key == "type":
            merged[key] = [kind for kind in _types(left) if kind in _types(right)]
        elif key == "enum":
            merged[key] = [value for value in one if value in other]
        elif key == "required":
            merged[key] = one + other
        elif key == "properties":
            shared = {name: {"allOf": [one[name], other[name]]} for name in one if name in other}
            merged[key] = one | other | shared
        elif key in _LOWER_BOUNDS + _UPPER_BOUNDS:
            merged[key] = max(one, other) if key in _LOWER_BOUNDS else min(one, other)
        elif one != other:
            merged["allOf"] = [*merged.get("allOf", ()), {key: one}]
    return merged


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", list(_TYPES))
    kinds = [given] if isinstance(given, str) else list(given)
    return list(dict.fromkeys([*kinds, "integer"] if "number" in kinds else kinds))


def _by_type(schema: dict[str, Any]) -> list[Schema]:
    kinds = _types(schema)
    typed: list[Schema] = []
    for kind in kinds:
        fits = _TYPES[kind]
        values = schema.get("enum", _FEW_VALUES.get(kind))
        if kind == "integer" and "number" in kinds:
            continue
        if values is None:
            typed.append(schema | {"type": kind})
        elif values := [
            v for v in values if isinstance(v, fits) and isinstance(v, bool) == (kind == "boolean")
        ]:
            typed.append({"type": kind, "enum": values})
    return typed
