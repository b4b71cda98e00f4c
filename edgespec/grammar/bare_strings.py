"""A string's schema as a terminal for text without JSON's quotes and escapes."""

import math

from edgespec.errors import SchemaError
from edgespec.grammar.formats import FORMATS
from edgespec.grammar.lark import Lark, literal, repeated
from edgespec.grammar.patterns import LAST_CHARACTER, PatternError, Ranges, clipped
from edgespec.grammar.strings import Demands, Strings
from edgespec.text.formats.base import ANYTHING, Schema, without
from edgespec.text.tools import Tool


class BareStrings(Strings):
    _free = "/(?s:.)/"

    def _terminal(self, demands: Demands) -> str:
        return self._contents(demands)

    def character(self, ranges: Ranges) -> str:
        self._lark.spend(len(ranges))
        if not (spans := clipped(ranges, (0, 0xD7FF), (0xE000, LAST_CHARACTER))):
            raise PatternError("a class holds no character")
        listed = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in spans)
        return self._lark.terminal(f"/[{listed}]/")


class DelimitedStrings(BareStrings):
    """With `end` behind it, a terminal's first match ends at the first `end`.

    No start of `end` may also be an end of it.
    """

    def __init__(self, lark: Lark, end: str) -> None:
        super().__init__(lark)
        self._end = end

    def _terminal(self, demands: Demands) -> str:
        contents = self._contents(demands)
        if demands != Demands(demands.least, demands.most):
            return self._lark.terminal(f"{contents} & {without([self._end])}")
        if not demands.least:
            return contents
        # llguidance gives up on a long count beside a negation, so this one ends early.
        too_few = repeated(self._lark.terminal(self._free), 0, demands.least - 1)
        return self._lark.terminal(f"{contents} & ~({too_few} {literal(self._end)} {ANYTHING})")


def bare_string(lark: Lark, tool: Tool, schema: Schema, end: str) -> str:
    """With `end` behind it, the terminal's first match ends at the first `end`.

    `schema` is a branch, as `edgespec.text.formats.branches` makes them.
    """

    def cannot(keyword: str) -> None:
        if tool.strict:
            raise SchemaError(
                f"The tool {tool.name} has a string with {keyword}, which cannot be enforced in "
                "this model's calls; leave it out, or set strict to false."
            )

    for keyword in sorted(schema.keys() & {"not", "if"}):
        cannot(keyword)
    least, most = schema.get("minLength"), schema.get("maxLength")
    least = max(least, 0) if isinstance(least, int) else 0
    most = max(most, least) if isinstance(most, int) else math.inf
    character, wanted = lark.terminal("/(?s:.)/"), []
    for part in (schema, *schema.get("allOf", ())):
        patterns = (part.get("pattern"), FORMATS.get(str(part.get("format"))))
        for pattern in (pattern for pattern in patterns if isinstance(pattern, str)):
            try:
                wanted.append(lark.terminal(BareStrings(lark).matching(pattern)))
            except PatternError:
                cannot("pattern")
    if wanted:
        wanted += [repeated(character, least, most)] if least or most < math.inf else []
        return lark.terminal(" & ".join([*wanted, without([end])]))
    # llguidance gives up on a long count beside a negation. So only the characters that must be
    # there are kept from beginning `end`; behind them, it ends the string anyway.
    rest = repeated(character, 0, most - least)
    if not least:
        return lark.terminal(rest)
    open_end = f"~({ANYTHING} {literal(end[0])})"
    first = lark.terminal(
        f"{repeated(character, least, least)} & {without([end[:2]])} & {open_end}"
    )
    return lark.terminal(f"{first} {rest}")
