"""Schemas multiplied out into shapes, which hold no choices and no references."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from edgespec.grammar.formats import FORMATS
from edgespec.grammar.keywords import KINDS, NUMBER, Document, Part, Schema, gap
from edgespec.grammar.lark import Lark
from edgespec.grammar.numbers import Bound, Numbers, exact
from edgespec.grammar.patterns import is_found, parse

# The parser follows every shape that an answer may still take, so conditions must not multiply
# them without limit.
_MOST_SHAPES = 32
# How deep required keys are searched for what tells two objects apart.
_DEPTH = 3
_COMBINING = {"allOf", "anyOf", "oneOf", "conditions", "negated"}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_OPPOSITE = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE |= {opened: closed for closed, opened in _OPPOSITE.items()}
_KIND_OF_KEYWORD = {
    "multipleOf": NUMBER,
    "format": {"string"},
    **dict.fromkeys(("items", "uniqueItems"), frozenset({"array"})),
    **dict.fromkeys(
        ("additionalProperties", "patternProperties", "propertyNames"), frozenset({"object"})
    ),
    "oneOf": KINDS,
}


def kind_of(value: object) -> str:
    if isinstance(value, bool | str) or value is None:
        return "null" if value is None else "string" if isinstance(value, str) else "boolean"
    return "fraction" if isinstance(value, float) and value % 1 else "integer"


class Shape:
    """Parts that must all hold."""

    def __init__(self, lark: Lark, parts: tuple[Part, ...] = ()) -> None:
        self._lark, self.parts = lark, parts

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(id(part) for part in self.parts if part.keys() - _COMBINING)

    @property
    def kinds(self) -> frozenset[str]:
        return KINDS.intersection(*self.all("type"))

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def span(self, counted: str) -> tuple[int, float]:
        least = max(self.all(f"min{counted}"), default=0)
        return int(least), min(self.all(f"max{counted}"), default=math.inf)

    def bounds(self, side: str) -> list[Bound]:
        closed, opened = self.all(side.lower()), self.all(f"exclusive{side}")
        return [(bound, False) for bound in closed] + [(bound, True) for bound in opened]

    def numbers(self, is_integer: bool) -> Numbers:
        lows, highs = self.bounds("Minimum"), self.bounds("Maximum")
        return Numbers.within(lows, highs, self.all("multipleOf"), is_integer)

    @property
    def patterns(self) -> list[str]:
        return [*self.all("pattern"), *(FORMATS[name] for name in self.all("format"))]

    @property
    def excluded(self) -> list[Any]:
        return [value for values in self.all("notEnum") for value in values]

    @property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.all("required") for name in names)

    @property
    def declarations(self) -> list[dict[str, Schema]]:
        """The lists of keys that the schema's author wrote."""
        return [part["properties"] for part in self.parts if "declares" in part]

    @property
    def names(self) -> dict[str, None]:
        lists = [*self.declarations, *self.all("properties"), *self.all("required")]
        return dict.fromkeys(name for names in lists for name in names)

    def values(self) -> list[Any] | None:
        """All of them, if they are listed."""
        if not (lists := self.all("enum")):
            return None
        self._lark.spend(sum(map(len, lists)))
        common = set.intersection(*({(kind_of(v), v) for v in values} for values in lists))
        common -= {(kind_of(value), value) for value in self.excluded}
        kinds, listed = self.kinds, {(kind_of(value), value): value for value in lists[0]}
        return [
            v for key, v in listed.items() if key in common and key[0] in kinds and self._fits(v)
        ]

    def _fits(self, value: Any) -> bool:
        if isinstance(value, str):
            least, most = self.span("Length")
            return (
                least <= len(value) <= most
                and all(self.finds(pattern, value) for pattern in self.patterns)
                and not any(self.finds(pattern, value) for pattern in self.all("notPattern"))
            )
        return kind_of(value) not in NUMBER or (
            all(value > b if is_open else value >= b for b, is_open in self.bounds("Minimum"))
            and all(value < b if is_open else value <= b for b, is_open in self.bounds("Maximum"))
            and all(exact(value) % exact(step) == 0 for step in self.all("multipleOf"))
        )

    def finds(self, pattern: str, text: str) -> bool:
        return is_found(parse(pattern), text, self._lark.spend)

    def of_key(self, name: str) -> list[Schema]:
        """The schemas of that key's value."""
        schemas = []
        for part in self.parts:
            own = [s for p, s in part.get("patternProperties", {}).items() if self.finds(p, name)]
            own += [part["properties"][name]] if name in part.get("properties", ()) else []
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def of_item(self, index: int) -> list[Schema]:
        return [
            firsts[index]
            if index < len(firsts := part.get("prefixItems", ()))
            else part.get("items", True)
            for part in self.parts
        ]


class Shapes:
    """A shape that is given may still be empty; one that is left out surely is."""

    def __init__(self, root: Schema, lark: Lark, with_conditions: bool) -> None:
        """Without conditions, oneOf is anyOf, and `not`, `if` and dependencies are passed over."""
        self._with_conditions = with_conditions
        self._document, self._lark = Document(root, lark), lark
        # Shapes and caches know parts by their identity, so each is made once and kept.
        self._negations: dict[tuple[int, str], Part] = {}
        self._gaps: dict[str, Part] = {}
        self._known: dict[tuple[int, ...], tuple[Sequence[Schema], list[Shape]]] = {}

    def of(self, schemas: Sequence[Schema], depth: int = _DEPTH) -> list[Shape]:
        schemas = [schema for schema in schemas if schema is not True]
        if (key := (depth, *map(id, schemas))) not in self._known:
            shapes = [Shape(self._lark)]
            for schema in schemas:
                shapes = self._narrowed(shapes, schema, depth)
            self._known[key] = (schemas, shapes)
        return self._known[key][1]

    def _narrowed(self, shapes: list[Shape], schema: Schema, depth: int) -> list[Shape]:
        if isinstance(schema, bool):
            return shapes if schema else []
        part = self._document.read(schema)
        return [found for shape in shapes for found in self._with(shape, part, depth)]

    def _with(self, shape: Shape, part: Part, depth: int) -> list[Shape]:
        self._lark.spend(3 + len(shape.parts))
        if any(part is known for known in shape.parts):
            return [shape]
        shapes = [Shape(self._lark, (*shape.parts, part))]
        if part.keys() - _COMBINING and self._is_empty(shapes[0], depth):
            return []
        for schema in part.get("allOf", ()):
            shapes = self._narrowed(shapes, schema, depth)
        if "negated" in part:
            shapes = self._narrowed(shapes, self._negation(*part["negated"]), depth)
        if "anyOf" in part:
            shapes = [s for option in part["anyOf"] for s in self._narrowed(shapes, option, depth)]
        if "oneOf" in part:
            options = part["oneOf"]
            shapes = [
                s for at in range(len(options)) for s in self._only(shapes, options, at, depth)
            ]
        for keyword, condition in part.get("conditions", ()) if self._with_conditions else ():
            shapes = self._if_few(shapes, self._narrowed(shapes, condition, depth), keyword)
        return shapes

    def _only(self, shapes: list[Shape], options: list[Schema], at: int, depth: int) -> list[Shape]:
        shapes = self._narrowed(shapes, options[at], depth)
        for other in options[:at] + options[at + 1 :] if self._with_conditions else ():
            apart = []
            for shape in shapes:
                if self._narrowed([shape], other, depth):
                    apart += self._narrowed([shape], self._negation(other, "oneOf"), depth)
                else:
                    apart.append(shape)
            shapes = self._if_few(shapes, apart, "oneOf")
        return shapes

    def _if_few(self, before: list[Shape], after: list[Shape], keyword: str) -> list[Shape]:
        if len(after) <= max(len(before), _MOST_SHAPES):
            return after
        mark = self._gaps.setdefault(keyword, gap(KINDS, keyword, "it has too many cases"))
        return [Shape(self._lark, (*shape.parts, mark)) for shape in before]

    def _is_empty(self, shape: Shape, depth: int) -> bool:
        if (values := shape.values()) is not None:
            return not values
        kinds = shape.kinds
        if kinds and kinds <= NUMBER:
            return shape.numbers("fraction" not in kinds).is_empty
        for counted, kind in _COUNTED.items():
            least, most = shape.span(counted)
            kinds -= {kind} if least > most else set()
        if kinds == {"object"} and depth:
            self._lark.spend(len(required := shape.required) * len(shape.parts) // 2)
            return not all(self.of(shape.of_key(name), depth - 1) for name in required)
        return not kinds

    def _negation(self, schema: Schema, cause: str) -> Schema:
        if isinstance(schema, bool):
            return not schema
        part = self._document.read(schema)
        if (id(part), cause) not in self._negations:
            self._negations[id(part), cause] = Part(anyOf=list(_ways_to_fail(part, cause)))
        return self._negations[id(part), cause]


def _ways_to_fail(part: Part, cause: str) -> Iterator[Schema]:
    def failing(schema: Schema) -> Part:
        return Part(negated=(schema, cause))

    for key, value in part.items():
        if value == {} or value is (key != "uniqueItems"):
            continue  # it forbids nothing
        if key == "type":
            yield Part(type=KINDS - value, cause=cause)
        elif key == "enum":
            yield Part(notEnum=value, cause=cause)
        elif key == "pattern":
            yield Part(type={"string"}, notPattern=value)
        elif key in _OPPOSITE:
            yield Part({"type": NUMBER, _OPPOSITE[key]: value})
        elif key[3:] in _COUNTED:
            other = (
                {f"max{key[3:]}": value - 1} if key[:3] == "min" else {f"min{key[3:]}": value + 1}
            )
            yield Part(other, type={_COUNTED[key[3:]]})
        elif key == "required":
            yield from (Part(type={"object"}, properties={name: False}) for name in value)
        elif key == "properties":
            for name, inner in value.items():
                yield Part(
                    type={"object"}, required=[name], properties={name: failing(inner)}, cause=cause
                )
        elif key == "prefixItems":
            for at, inner in enumerate(value):
                yield Part(
                    type={"array"}, minItems=at + 1, prefixItems=[*[True] * at, failing(inner)]
                )
        elif key == "allOf":
            yield from map(failing, value)
        elif key == "conditions":
            yield from (failing(condition) for _, condition in value)
        elif key == "anyOf":
            yield Part(allOf=list(map(failing, value)))
        elif key == "negated":
            yield value[0]
        elif key == "gaps":
            yield from (Part(gaps=[found], type=found[0]) for found in value)
        elif key in _KIND_OF_KEYWORD:
            why = f"its cases differ in {key}"
            yield Part(gap(KINDS, cause, why), type=_KIND_OF_KEYWORD[key])
