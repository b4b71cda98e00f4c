"""A Lark grammar in the making, for one model's vocabulary."""

import re
from collections.abc import Callable

from edgespec.errors import SchemaError
from edgespec.grammar.bare_strings import bare_string
from edgespec.grammar.lark import TOO_COSTLY, Lark
from edgespec.grammar.notations import DELIMITER_RULE
from edgespec.grammar.schemas import MOST_SCHEMA_BYTES, schema_rule
from edgespec.grammar.text_rules import text_rule
from edgespec.text.formats.base import NotationName, Schema, as_json
from edgespec.text.formats.gemma import DELIMITER
from edgespec.text.structure import Structure, TextRule
from edgespec.text.tools import Tool

_MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")
# Where each argument has its own rule, each one that has a reference repeats the whole schema.
_MOST_BYTES = 8 * MOST_SCHEMA_BYTES


class LarkRules:
    """`edgespec.text.formats.base.Rules` describes the methods."""

    def __init__(self, special: Callable[[str], str | None]) -> None:
        #: The name in a grammar of a token that no text matches.
        self.special = special
        #: The rules that come from the caller's schemas, and may be too costly to compile.
        self.given: list[str] = []
        self._own: list[str] = []
        self._values: dict[str, str] = {}
        self._count = self._bytes = 0

    def text(self, start: str) -> str:
        delimiter = f"{DELIMITER_RULE}: {self.literal(DELIMITER)}"
        return "\n".join([f"start: {start}", delimiter, *self._own, *self.given])

    def name(self, kind: str) -> str:
        self._count += 1
        # No name begins with another, as a schema's further rules begin with its name.
        return f"{kind}{self._count}{'X' if kind.isupper() else 'x'}"

    def add(self, definition: str) -> None:
        self._own.append(definition)

    def define(self, kind: str, body: str, *, lazy: bool = False) -> str:
        name = self.name(kind)
        self.add(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def literal(self, text: str) -> str:
        pieces = filter(None, _MARKER.split(text))
        return " ".join(self.special(piece) or as_json(piece) for piece in pieces)

    def answer(self, structure: Structure) -> str:
        name = self.name("answer")
        if isinstance(structure, TextRule):
            self.given.append(text_rule(name, structure))
        else:
            self.given.append(schema_rule(name, structure))
        return name

    def value(self, tool: Tool, schema: Schema, notation: NotationName = "json") -> str:
        key = repr((tool.name, schema, notation))
        self._bytes += len(key)
        if self._bytes > _MOST_BYTES:
            raise SchemaError(TOO_COSTLY)
        if key not in self._values:
            name = self._values[key] = self.name("value")
            self.given.append(
                schema_rule(name, schema, tool=tool.name, strict=tool.strict, notation=notation)
            )
        return self._values[key]

    def bare_string(self, tool: Tool, schema: Schema, end: str) -> str:
        lark = Lark(name := self.name("string"))
        terminal = bare_string(lark, tool, schema, end)
        self.given.append("\n".join([f"{name}: {terminal}", *lark.lines]))
        return self.define("bare", f"{terminal} {as_json(end)}", lazy=True)

    def check(self, tool: Tool) -> None:
        schema_rule("unused", tool.schema, tool=tool.name, strict=tool.strict)
