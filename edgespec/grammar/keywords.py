"""One schema's keywords, checked, and in one form whichever draft they follow."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from edgespec.grammar.formats import FORMATS
from edgespec.grammar.lark import Lark
from edgespec.grammar.patterns import PatternError
from edgespec.grammar.strings import Strings

#: A number is an integer or a fraction.
KINDS = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
NUMBER = frozenset({"integer", "fraction"})
# Many clients keep every number as a float.
_EXACT_INTEGERS = 2**53
_TOO_LARGE = "it demands a number beyond 2^53, which needs a string"


class Part(dict[str, Any]):
    """Keywords as `Document.read` leaves them. Beside JSON Schema's own there are:

    notEnum, notPattern: what a value must not be.
    negated: a schema that must not hold, and the keyword that says so.
    conditions: further schemas that must hold, each with the keyword that it comes from.
    gaps: the kinds of value for which a keyword cannot be enforced, its name, and why.
    declares: present if the schema's author listed `properties` here.
    """


Schema = dict[str, Any] | bool


def gap(kinds: frozenset[str] | set[str], keyword: str, why: str = "") -> Part:
    return Part(gaps=[(kinds, keyword, why)])


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _map_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _is_type(value: Any) -> bool:
    return isinstance(value, str) and value in KINDS - {"fraction"} | {"number"}


_is_names = _list_of(lambda value: isinstance(value, str))
_GROUPS: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("type", "JSON's types, such as string", lambda v: _is_type(v) or _list_of(_is_type)(v)),
    ("const", "a value", lambda v: True),
    ("enum", "a list", lambda v: isinstance(v, list)),
    ("minimum maximum", "a number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda v: isinstance(v, int | float)),
    ("multipleOf", "a positive number", lambda v: _is_number(v) and v > 0),
    (
        "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
        "a count",
        lambda v: _is_number(v) and v >= 0 and v % 1 == 0,
    ),
    ("pattern format $ref $dynamicRef $recursiveRef", "a string", lambda v: isinstance(v, str)),
    ("uniqueItems", "true or false", lambda v: isinstance(v, bool)),
    ("required", "a list of names", _is_names),
    ("items", "a schema", lambda v: _is_schema(v) or _list_of(_is_schema)(v)),
    (
        "additionalProperties additionalItems unevaluatedProperties unevaluatedItems "
        "propertyNames contains not if then else",
        "a schema",
        _is_schema,
    ),
    ("allOf anyOf oneOf prefixItems", "a list of schemas", _list_of(_is_schema)),
    ("properties patternProperties", "an object of schemas", _map_of(_is_schema)),
    (
        "dependencies dependentRequired dependentSchemas",
        "an object of names or schemas",
        _map_of(lambda v: _is_schema(v) or _is_names(v)),
    ),
]
_KEYWORDS = {key: (wanted, check) for keys, wanted, check in _GROUPS for key in keys.split()}
_BESIDE = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies", "contains"}
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples", "example")


class Document:
    """A whole schema, with the places that its references lead to."""

    def __init__(self, root: Schema, lark: Lark) -> None:
        self._lark, self._patterns = lark, Strings(Lark("trial"))
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._ref_stands_alone = bool(re.search("draft-0[3-7]", draft))
        self._id = "id" if re.search("draft-0[34]", draft) else "$id"
        self._places: dict[str, Any] = {"": root}
        self._bases: dict[int, str] = {}
        self._parts: dict[int, Part] = {}
        self._index(root, "")

    def read(self, schema: dict[str, Any]) -> Part:
        if isinstance(schema, Part):
            return schema
        if id(schema) not in self._parts:
            self._lark.spend(10 + len(schema))
            self._parts[id(schema)] = self._read(schema)
        return self._parts[id(schema)]

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, list):
            for item in node:
                self._index(item, base)
        if not isinstance(node, dict):
            return
        if isinstance(name := node.get(self._id), str):
            self._places.setdefault(_joined(base, name), node)
            base = urldefrag(_joined(base, name)).url
        if isinstance(name := node.get("$anchor"), str):
            self._places[f"{base}#{name}"] = node
        self._bases[id(node)] = base
        for key, value in node.items():
            if key not in _DATA:
                is_named = key in _NAMED and isinstance(value, dict)
                self._index(list(value.values()) if is_named else value, base)

    def _target(self, schema: dict[str, Any]) -> Schema:
        address = _joined(self._bases.get(id(schema), ""), schema["$ref"])
        place, _, pointer = address.partition("#")
        node = self._places.get(address)
        if node is None and pointer.startswith("/"):
            node = self._places.get(place)
            for step in unquote(pointer).split("/")[1:]:
                node = {str(i): v for i, v in enumerate(node)} if isinstance(node, list) else node
                name = step.replace("~1", "/").replace("~0", "~")
                node = node.get(name) if isinstance(node, dict) else None
        if isinstance(node, dict | bool):
            return node
        return gap(KINDS, "$ref", f"{schema['$ref'][:100]!r} is not in the schema")

    def _read(self, schema: dict[str, Any]) -> Part:
        if isinstance(schema.get("$ref"), str) and self._ref_stands_alone:
            return Part(allOf=[self._target(schema)])
        part, also = Part(), list[Schema]()
        for key, value in schema.items():
            if key not in _KEYWORDS:
                self._lark.spend(10)
                if (meant := _meant(key, value)) and meant not in schema:
                    also.append(gap(KINDS, key, f"it is unknown: did you mean {meant}?"))
                elif _is_stray_property(key, value, schema):
                    also.append(gap(KINDS, key, "it is unknown: does it belong in properties?"))
            elif _KEYWORDS[key][1](value):
                part[key] = value
            elif key == "type" or not (value is None or (key, value) == ("required", False)):
                also.append(gap(KINDS, key, f"it must be {_KEYWORDS[key][0]}"))
        _modernise(part)
        if part.pop("$ref", None) is not None:
            also.insert(0, self._target(schema))
        also += [*self._check_patterns(part), *_gaps(part), *_values(part), *part.pop("allOf", ())]
        conditions = list(_conditions(part))
        part.update({key: v for key, v in (("allOf", also), ("conditions", conditions)) if v})
        return part

    def _check_patterns(self, part: Part) -> Iterator[Part]:
        patterns = [("pattern", part["pattern"])] if "pattern" in part else []
        patterns += [("patternProperties", text) for text in part.get("patternProperties", ())]
        for keyword, text in patterns:
            try:
                self._patterns.matching(text)
            except PatternError as error:
                part.pop(keyword, None)
                if keyword == "patternProperties":
                    part["additionalProperties"] = True
                kind = "string" if keyword == "pattern" else "object"
                yield gap({kind}, keyword, f"in {text[:100]!r}, {error}")


def _joined(base: str, reference: str) -> str:
    address = base + reference if reference.startswith("#") else urljoin(base, reference)
    return address.removesuffix("#")


def _meant(key: str, value: Any) -> str | None:
    """The keyword from which `key` differs by case, separators, or one slip of the hand."""
    if key.startswith("x-") or not key[:1].isalpha():
        return None
    word = re.sub("[-_ ]", "", key).lower()
    for keyword, (_, fits) in _KEYWORDS.items():
        # A short keyword is a letter away from ordinary words, such as `note` and `cost`.
        is_likely = len(keyword) > 5 or (len(keyword) > 3 and keyword != "const" and fits(value))
        if word == keyword.lower() or (is_likely and _is_slip(word, keyword.lower())):
            return keyword
    return None


def _is_stray_property(key: str, value: Any, schema: dict[str, Any]) -> bool:
    """Whether a field's schema stands where nothing else describes the value."""
    return (
        isinstance(value, dict)
        and _is_type(value.get("type"))
        and key not in (*_DATA, *_NAMED)
        and not key.startswith(("x-", "$", "_"))
        and schema.get("type", "object") == "object"
        and schema.keys() & _KEYWORDS.keys() <= {"type", "required"}
    )


def _is_slip(word: str, right: str) -> bool:
    same = next((i for i, a in enumerate(word) if a != right[i : i + 1]), len(word))
    a, b = word[same:], right[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a[1::-1] + a[2:] == b


def _modernise(part: Part) -> None:
    if "type" in part:
        names = {part["type"]} if isinstance(part["type"], str) else set(part["type"])
        part["type"] = (names | NUMBER if "number" in names else names) & KINDS
    for closed, opened in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(opened), bool) and part.pop(opened) and closed in part:
            part[opened] = part.pop(closed)
    rest = part.pop("additionalItems", True)
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], rest
    for late, early in (
        ("unevaluatedProperties", "additionalProperties"),
        ("unevaluatedItems", "items"),
    ):
        if late in part and (early in part or not part.keys() & _BESIDE):
            part.setdefault(early, part.pop(late))
    if part.get("format") not in FORMATS:
        part.pop("format", None)
    if "properties" in part:
        part["declares"] = True


def _gaps(part: Part) -> Iterator[Part]:
    for keyword, kind in (("unevaluatedProperties", "object"), ("unevaluatedItems", "array")):
        if part.get(keyword, True) not in (True, {}):
            yield gap({kind}, keyword, "it stands beside keywords that combine schemas")
    least, most = part.pop("minContains", 1), part.pop("maxContains", None)
    if (wanted := part.pop("contains", None)) in (True, {}):
        yield Part(minItems=least) if most is None else Part(minItems=least, maxItems=most)
    elif wanted is not None and (least or most is not None):
        yield gap({"array"}, "contains")
    for keyword in ("$dynamicRef", "$recursiveRef"):
        if part.pop(keyword, None) is not None:
            yield gap(KINDS, keyword)
    for sign, keywords in (
        (1, ("minimum", "exclusiveMinimum")),
        (-1, ("maximum", "exclusiveMaximum")),
    ):
        for keyword in keywords:
            if sign * part.get(keyword, 0) > _EXACT_INTEGERS:
                yield gap(NUMBER, keyword, _TOO_LARGE)


def _values(part: Part) -> Iterator[Schema]:
    """Afterwards, `enum` holds no arrays or objects."""
    if "const" in part:
        yield _one_of_values([part.pop("const")])
    if "enum" in part:
        yield _one_of_values(part.pop("enum"))


def _one_of_values(values: list[Any]) -> Part:
    scalars, ways = [], []
    for value in values:
        if isinstance(value, list):
            items = [_one_of_values([item]) for item in value]
            ways.append(
                Part(type={"array"}, prefixItems=items, minItems=len(items), maxItems=len(items))
            )
        elif isinstance(value, dict):
            named = {name: _one_of_values([item]) for name, item in value.items()}
            ways.append(
                Part(
                    type={"object"},
                    properties=named,
                    required=list(named),
                    additionalProperties=False,
                )
            )
        elif isinstance(value, int) and abs(value) > _EXACT_INTEGERS:
            ways.append(Part(gap(NUMBER, "enum", _TOO_LARGE), enum=[value]))
        else:
            scalars.append(value)
    return Part(anyOf=[Part(enum=scalars), *ways]) if ways else Part(enum=scalars)


def _conditions(part: Part) -> Iterator[tuple[str, Part]]:
    if "not" in part:
        yield "not", Part(negated=(part.pop("not"), "not"))
    test, then, otherwise = part.pop("if", None), part.pop("then", True), part.pop("else", True)
    if test is not None and not (then in (True, {}) and otherwise in (True, {})):
        failed = Part(negated=(test, "if"))
        yield "if", Part(anyOf=[Part(allOf=[test, then]), Part(allOf=[failed, otherwise])])
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, needs in part.pop(keyword, {}).items():
            if needs not in ([], {}, True):
                more = Part(required=needs) if isinstance(needs, list) else needs
                present = Part(type={"object"}, required=[name], allOf=[more])
                yield keyword, Part(anyOf=[Part(properties={name: False}), present])
