"""Terminals for the strings of JSON and of Python, with their escapes."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from edgespec.errors import import_extra
from edgespec.grammar.lark import Lark, digits_between, literal, repeated
from edgespec.grammar.patterns import (
    END,
    LAST_CHARACTER,
    START,
    Character,
    Choice,
    Lookahead,
    Pattern,
    PatternError,
    Ranges,
    Repeat,
    Series,
    clipped,
    parse,
)

_SHORT = {"\\": r"\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# Under a pattern, printable ASCII has one spelling, so that it can be forced.
_ESCAPED = ((0, 0x1F), (0x7F, 0xD7FF), (0xE000, 0xFFFF))
_EVERY = Character(((0, LAST_CHARACTER),))
_CODE = (
    r"u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
# Probes run in this process, so their patterns are short, and their work is limited.
_MOST_PROBED, _PROBE_STEPS, _PROBE_FUEL = 4000, 1000, 50_000


class _Side(Enum):
    """What lies between a part of a pattern and one end of the string."""

    ANYTHING, NOTHING, PATTERN = range(3)


def spellings(value: object) -> list[str]:
    """As json.dumps writes it, with and without ensure_ascii."""
    escaped, raw = json.dumps(value), json.dumps(value, ensure_ascii=False)
    has_half_a_pair = any("\ud800" <= character <= "\udfff" for character in raw)
    return [literal(text) for text in ([escaped] if has_half_a_pair else [raw, escaped])]


@dataclass(frozen=True)
class Demands:
    """On a string."""

    least: int = 0
    most: float = math.inf
    patterns: Sequence[str] = ()
    not_patterns: Sequence[str] = ()
    not_values: Sequence[str] = ()

    @property
    def is_counted(self) -> bool:
        return self.least > 0 or self.most < math.inf

    @property
    def may_clash(self) -> bool:
        count = len(self.patterns) + bool(self.not_values) + self.is_counted
        is_negated = bool(self.not_patterns) or any("(?" in text for text in self.patterns)
        return is_negated or (count > 1 and (bool(self.patterns) or self.most == 0))


class Strings:
    _quote = '"'
    #: Any character, in every spelling.
    _free = rf'/[^"\\\x00-\x1F]|\\(["\\\/bfnrt]|{_CODE})/'
    #: The control characters that need no escape.
    _raw_controls: Ranges = ()

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._characters: dict[Ranges, str] = {}

    def terminal(self, demands: Demands) -> str | None:
        """None if no string meets all the demands, since an answer would get stuck there."""
        if demands.least > demands.most:
            return None
        length = sum(map(len, [*demands.patterns, *demands.not_patterns]))
        if demands.may_clash and length <= _MOST_PROBED:
            probe = Lark("probe")
            name = Strings(probe)._terminal(demands)
            self._lark.spend(_PROBE_STEPS)
            if _matches_nothing("\n".join([f"start: {name}", *probe.lines])):
                return None
        return self._terminal(demands)

    def _terminal(self, demands: Demands) -> str:
        quote = literal(self._quote)
        return self._lark.terminal(f"{quote} {self._contents(demands)} {quote}")

    def _contents(self, demands: Demands) -> str:
        wanted = [self.matching(pattern) for pattern in demands.patterns]
        unwanted = [self.matching(pattern) for pattern in demands.not_patterns]
        unwanted += [self._exactly(value) for value in demands.not_values]
        if demands.is_counted or not wanted:
            character = self.character(_EVERY.ranges) if wanted or unwanted else self._free
            wanted.append(repeated(self._lark.terminal(character), demands.least, demands.most))
        if unwanted:
            wanted.append(f"~{self._lark.terminal(*unwanted)}")
        return self._lark.terminal(" & ".join(wanted))

    def matching(self, pattern: str) -> str:
        """What stands between the quotes."""
        self._lark.spend(2 * len(pattern))
        return self._part(parse(pattern), _Side.ANYTHING, _Side.ANYTHING)

    def matching_whole(self, pattern: str) -> str:
        self._lark.spend(2 * len(pattern))
        return self._part(parse(pattern), _Side.NOTHING, _Side.NOTHING)

    def _exactly(self, value: str) -> str:
        if value.isascii() and value.isprintable() and not set(value) & set("'\"\\"):
            return literal(value)
        return " ".join(self.character(((ord(character),) * 2,)) for character in value)

    def _part(self, node: Pattern, before: _Side, after: _Side) -> str:
        if isinstance(node, Choice):
            return self._lark.terminal(*(self._part(item, before, after) for item in node.items))
        if isinstance(node, Character):
            body = self.character(node.ranges)
        elif isinstance(node, Repeat):
            item = self._lark.terminal(self._part(node.item, _Side.PATTERN, _Side.PATTERN))
            body = repeated(item, node.least, node.most)
        else:
            return self._series(node.items if isinstance(node, Series) else (node,), before, after)
        return " ".join([*self._padding(before), body, *self._padding(after)])

    def _series(self, items: tuple[Pattern, ...], before: _Side, after: _Side) -> str:
        while items[:1] == (START,) and before != _Side.PATTERN:
            items, before = items[1:], _Side.NOTHING
        while items[-1:] == (END,) and after != _Side.PATTERN:
            items, after = items[:-1], _Side.NOTHING
        for at, item in enumerate(items):
            if isinstance(item, Lookahead) and after != _Side.PATTERN:
                head = self._series(items[:at], before, _Side.PATTERN)
                start = before if (at, before) == (0, _Side.NOTHING) else _Side.PATTERN
                ahead = self._lark.terminal(self._part(item.item, start, _Side.ANYTHING))
                rest = self._series(items[at + 1 :], start, after)
                return (
                    f"{head} {self._lark.terminal(f'{rest} & ' + '~' * item.is_negative + ahead)}"
                )
            if not isinstance(item, Character | Choice | Repeat):
                raise PatternError("an anchor or a look-ahead is not supported in that place")
        parts = [
            self._part(
                item,
                before if at == 0 else _Side.PATTERN,
                after if at == len(items) - 1 else _Side.PATTERN,
            )
            for at, item in enumerate(items)
        ]
        return " ".join(parts or self._padding(before) or self._padding(after) or ['""'])

    def _padding(self, side: _Side) -> list[str]:
        return [f"{self.character(_EVERY.ranges)}*"] if side == _Side.ANYTHING else []

    def character(self, ranges: Ranges) -> str:
        if ranges not in self._characters:
            self._lark.spend(10 * len(ranges))
            if not (ways := "|".join(_ways_to_write(ranges, self._quote, self._raw_controls))):
                raise PatternError("a class holds no character")
            self._characters[ranges] = self._lark.terminal(f"/{ways}/")
        return self._characters[ranges]


class PythonStrings(Strings):
    # Not Python's, but templates print them so.
    _raw_controls = ((ord("\t"), ord("\n")),)

    def __init__(self, lark: Lark, quote: str) -> None:
        super().__init__(lark)
        self._quote = quote
        self._free = rf"""/[^{quote}\\\x00-\x08\x0B-\x1F]|\\(['"\\bfnrt]|{_CODE})/"""


def _matches_nothing(grammar: str) -> bool:
    library = import_extra("llguidance", "serve", "Schemas and tools")
    limits = library.LLParserLimits(initial_lexer_fuel=_PROBE_FUEL, step_lexer_fuel=_PROBE_FUEL)
    matcher = library.LLMatcher(library.LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return bool(matcher.get_error().startswith("NoExtension"))


def _ways_to_write(ranges: Ranges, quote: str, raw_controls: Ranges) -> Iterator[str]:
    printable = (0x20, ord(quote) - 1), (ord(quote) + 1, 0x5B), (0x5D, 0xD7FF)
    if raw := clipped(ranges, *raw_controls, *printable, (0xE000, LAST_CHARACTER)):
        yield "[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in raw) + "]"
    for character, letter in ({quote: quote} | _SHORT).items():
        if clipped(ranges, (ord(character), ord(character))):
            yield rf"\\{letter}"
    for low, high in clipped(ranges, *_ESCAPED):
        yield _escapes(low, high)
    for low, high in clipped(ranges, (0x10000, LAST_CHARACTER)):
        (first, start), (last, end) = divmod(low - 0x10000, 1024), divmod(high - 0x10000, 1024)
        pairs = [(first, first, start, end if first == last else 1023)]
        pairs += [(first + 1, last - 1, 0, 1023), (last, last, 0, end)] if first < last else []
        for a, b, c, d in pairs:
            if a <= b:
                yield _escapes(0xD800 + a, 0xD800 + b) + _escapes(0xDC00 + c, 0xDC00 + d)


def _escapes(low: int, high: int) -> str:
    return rf"\\u{digits_between(low, high, 4, 16)}"
