"""Rules for the values of a schema, in JSON or another notation.

llguidance's own JSON compiler loses a key that comes late, and has no place for other numbers
or formats, so it is not used. Spacing is fixed: what is forced is drafted for free.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from edgespec.errors import SchemaError
from edgespec.grammar.key_order import leading_keys
from edgespec.grammar.keywords import NUMBER, Part, Schema
from edgespec.grammar.lark import TOO_COSTLY, Lark, repeated
from edgespec.grammar.notations import Notation
from edgespec.grammar.numbers import Numbers, number_rule
from edgespec.grammar.sequences import MOST_TRACKED, Members, distinct_items, members_rule
from edgespec.grammar.shapes import Shape, Shapes, kind_of
from edgespec.grammar.strings import Demands

# llguidance's parser follows 2,000 choices at once at most.
_MOST_KEYS = 1000
# Each set of patterns that one key can match needs a rule.
_MOST_OVERLAPPING = 3


class Values:
    """Each method gives None, or nothing, where no value is valid."""

    def __init__(
        self,
        root: Schema,
        lark: Lark,
        notation: Notation,
        *,
        closes: bool,
        strict: bool,
        with_conditions: bool = True,
    ) -> None:
        self._root, self._lark, self._closes, self._strict = root, lark, closes, strict
        self._shapes, self._notation = Shapes(root, lark, with_conditions), notation
        self._rules: dict[tuple[int, ...], str | None] = {}
        self._numbers: dict[Numbers, str] = {}

    def rule(self, schemas: Sequence[Schema], outermost: Notation | None = None) -> str | None:
        """If it is an object, its own keys and brackets may have another notation."""
        shapes, notation = self._shapes.of(schemas), outermost or self._notation
        keys = leading_keys(shapes, self._lark, notation.sorts_keys)
        ordered = list(zip(shapes, keys, strict=True))
        # An object stays open if it cannot be valid without further keys.
        for closes in dict.fromkeys([self._closes, False]):
            if ways := [way for case in ordered if (way := self._shape(*case, closes, notation))]:
                return ways[0] if len(ways) == 1 else self._lark.rule(*ways)
        return None

    def _shape(
        self, shape: Shape, leading: list[str], closes: bool, notation: Notation
    ) -> str | None:
        if (
            key := (closes, type(notation) is type(self._notation), len(leading), *shape.key)
        ) not in self._rules:
            # It has its name before its body, which may refer to it.
            name = self._rules[key] = self._lark.new_name()
            start = len(self._lark.lines)
            if ways := list(self._ways(shape, leading, closes, notation)):
                self._lark.define(name, ways)
            else:
                self._rules[key] = None
                if any(name in line.split() for line in self._lark.lines[start:]):
                    raise SchemaError("A recursive part of the schema admits no value; correct it.")
        return self._rules[key]

    def _cannot(self, keyword: str, why: str = "") -> None:
        if self._strict:
            reason = f" ({why})" if why else ""
            raise SchemaError(
                f"The keyword {keyword[:100]} cannot be enforced{reason}; change or remove it."
            )

    def _ways(
        self, shape: Shape, leading: list[str], closes: bool, notation: Notation
    ) -> Iterator[str]:
        values = shape.values()
        kinds = shape.kinds if values is None else set(map(kind_of, values))
        for affected, keyword, why in itertools.chain(*shape.all("gaps")):
            if kinds & affected:
                self._cannot(keyword, why)
        if values is not None:
            yield from filter(None, [values and self._listed(shape, values)])
            return
        for word in (None, True, False):
            if kind_of(word) in kinds and not any(word is value for value in shape.excluded):
                yield from filter(None, [self._notation.listed([word])])
        if kinds & NUMBER:
            yield from self._number(shape)
        if "string" in kinds and (string := self._notation.string(_demands(shape))):
            yield string
        if "array" in kinds:
            yield from self._array(shape)
        if "object" in kinds:
            yield from self._object(shape, leading, closes, notation)

    def _listed(self, shape: Shape, values: Sequence[Any]) -> str | None:
        is_number = bool(shape.all("type")) or "fraction" in map(kind_of, values)
        forms = []
        for value in values:
            if kind_of(value) != "integer":
                forms.append(value)
            elif "fraction" in shape.kinds and (is_number or isinstance(value, float)):
                forms += [int(value), float(value)]
            else:
                forms.append(int(value))
        return self._notation.listed(forms)

    def _number(self, shape: Shape) -> Iterator[str]:
        if "integer" not in shape.kinds or NUMBER & set(map(kind_of, shape.excluded)):
            self._cannot(shape.all("cause")[-1], "it excludes single numbers")
        is_integer = "fraction" not in shape.kinds
        # Where any type will do, an integer may be longer than a float's digits.
        for only_integers in [is_integer] if shape.all("type") else [False, True]:
            if not (numbers := shape.numbers(only_integers)).is_empty:
                yield self._numerals(numbers)

    def _numerals(self, numbers: Numbers) -> str:
        if numbers not in self._numbers:
            if not (rule := number_rule(self._lark, numbers)):
                self._cannot("multipleOf", "it has too many digits for so wide a range")
                rule = self._numerals(replace(numbers, step=None))
            self._numbers[numbers] = rule
        return self._numbers[numbers]

    def _array(self, shape: Shape) -> Iterator[str]:
        (least, most), comma = shape.span("Items"), self._notation.comma
        count = max(map(len, shape.all("prefixItems")), default=0)
        items: list[str] = []
        while len(items) < min(count + 1, most):
            if item := self.rule(shape.of_item(len(items))):
                items.append(item)
            else:
                most = len(items)
        if least > most:
            return
        if any(shape.all("uniqueItems")) and most > 1:
            choices = None if count else self._few_values(shape.of_item(0))
            if choices is not None:
                yield from distinct_items(self._lark, comma, choices, least, most)
                return
            self._cannot("uniqueItems", f"it needs items from an enum of up to {MOST_TRACKED}")
        rest = '""'
        if most > max(count, 1):
            further, written = self._lark.rule(f"{comma} {items[count]}"), max(count, 1)
            rest = repeated(further, max(least - written, 0), most - written)
        for at in reversed(range(int(min(max(count, 1), most)))):
            rest = self._lark.rule(f"{comma if at else ''} {items[at]} {rest}") + "?" * (
                at >= least
            )
        yield f'"[" {rest} "]"'

    def _few_values(self, schemas: Sequence[Schema]) -> list[str] | None:
        terminals: dict[tuple[str, Any], str | None] = {}
        for shape in self._shapes.of(schemas):
            if (values := shape.values()) is None or len(values) > MOST_TRACKED:
                return None
            terminals |= {(kind_of(v), v): self._listed(shape, [v]) for v in values}
        return list(filter(None, terminals.values())) if len(terminals) <= MOST_TRACKED else None

    def _object(
        self, shape: Shape, leading: list[str], closes: bool, notation: Notation
    ) -> Iterator[str]:
        declared = dict.fromkeys(itertools.chain(*shape.declarations))
        required, names = shape.required, shape.names
        if len(names) > _MOST_KEYS:
            raise SchemaError(TOO_COSTLY)
        is_closed = closes and self._is_complete(shape, bool(declared))
        if is_closed:
            # A key that only tells one case of a condition from another is invented too.
            asked = (part.get("required", ()) for part in shape.parts if "cause" not in part)
            declared |= dict.fromkeys(itertools.chain(*asked))
        members = {}
        for name in names:
            is_allowed = (name in declared or not is_closed) and self._may_be_named(shape, name)
            value = is_allowed and self.rule(shape.of_key(name))
            if value and (key := notation.listed_key([name])):
                members[name] = f"{key} {value}"
            elif name in required:
                return
        others = [] if is_closed else list(self._other_members(shape, list(names), notation))
        least, most = shape.span("Properties")
        if others and least > len(required) + 1:
            self._cannot("minProperties", "keys that are not listed may repeat")
        if least > len(required) + 1 and len(members) - len(leading) > MOST_TRACKED:
            self._cannot("minProperties", f"keys beyond the first {MOST_TRACKED} may repeat")
        first = [members.pop(name) for name in leading]
        needed = [members.pop(name) for name in required if name in members]
        sorted_out = Members(first, needed, list(members.values()), others)
        yield from members_rule(self._lark, notation, sorted_out, least, most)

    def _is_complete(self, shape: Shape, has_names: bool) -> bool:
        """Whether its author listed the keys, and said nothing of others."""
        if any(
            map(shape.all, ("additionalProperties", "patternProperties", "unevaluatedProperties"))
        ):
            return False
        return has_names or (bool(shape.all("declares")) and shape in self._shapes.of([self._root]))

    def _may_be_named(self, shape: Shape, name: str) -> bool:
        rules = shape.all("propertyNames")
        return not rules or bool(self._shapes.of([*rules, Part(enum=[name])]))

    def _other_members(self, shape: Shape, names: list[str], notation: Notation) -> Iterator[str]:
        patterns = list(dict.fromkeys(itertools.chain(*shape.all("patternProperties"))))
        sizes = range(len(patterns) + 1 if len(patterns) <= _MOST_OVERLAPPING else 2)
        for inside in (group for size in sizes for group in itertools.combinations(patterns, size)):
            self._lark.spend(len(patterns))
            schemas = []
            for part in shape.parts:
                own = [s for p, s in part.get("patternProperties", {}).items() if p in inside]
                schemas += own or [part.get("additionalProperties", True)]
            if value := self.rule(schemas):
                outside = [pattern for pattern in patterns if pattern not in inside]
                keys = self._other_keys(shape, inside, outside, names, notation)
                yield from (f"{key} {value}" for key in keys if key)

    def _other_keys(
        self,
        owner: Shape,
        inside: Sequence[str],
        outside: Sequence[str],
        taken: list[str],
        notation: Notation,
    ) -> Iterator[str | None]:
        for shape in self._shapes.of(owner.all("propertyNames")):
            for affected, keyword, why in itertools.chain(*shape.all("gaps")):
                if "string" in affected:
                    self._cannot(keyword, why)
            if (values := shape.values()) is None:
                if "string" in shape.kinds:
                    yield notation.other_key(_demands(shape, inside, outside, taken))
            elif keys := [
                key
                for key in values
                if isinstance(key, str)
                and key not in taken
                and all(shape.finds(p, key) == (p in inside) for p in [*inside, *outside])
            ]:
                yield notation.listed_key(keys)


def _demands(
    shape: Shape, inside: Sequence[str] = (), outside: Sequence[str] = (), taken: Sequence[str] = ()
) -> Demands:
    excluded = (*taken, *(value for value in shape.excluded if isinstance(value, str)))
    wanted, unwanted = (*shape.patterns, *inside), (*shape.all("notPattern"), *outside)
    return Demands(*shape.span("Length"), wanted, unwanted, excluded)
