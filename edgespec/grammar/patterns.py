"""A schema's regular expressions, which are JavaScript's, as trees."""

from __future__ import annotations

import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

#: Of code points, with both ends, sorted and apart.
Ranges = tuple[tuple[int, int], ...]
LAST_CHARACTER = 0x10FFFF


class PatternError(ValueError):
    """The reason why a pattern is malformed, or cannot be enforced."""


@dataclass(frozen=True)
class Character:
    ranges: Ranges


@dataclass(frozen=True)
class Series:
    items: tuple[Pattern, ...]


@dataclass(frozen=True)
class Choice:
    items: tuple[Pattern, ...]


@dataclass(frozen=True)
class Repeat:
    item: Pattern
    least: int
    most: float


@dataclass(frozen=True)
class Lookahead:
    item: Pattern
    is_negative: bool


@dataclass(frozen=True)
class Anchor:
    is_start: bool


Pattern = Character | Series | Choice | Repeat | Lookahead | Anchor
START, END = Anchor(True), Anchor(False)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return tuple(result)


def inverted(ranges: Ranges) -> Ranges:
    gaps = itertools.pairwise([(0, -1), *ranges, (LAST_CHARACTER + 1, 0)])
    return tuple((a + 1, b - 1) for (_, a), (b, _) in gaps if a + 1 < b)


def clipped(ranges: Ranges, *limits: tuple[int, int]) -> Ranges:
    pairs = ((max(a, low), min(b, high)) for a, b in ranges for low, high in limits)
    return merged((a, b) for a, b in pairs if a <= b)


def _of(characters: str) -> Ranges:
    return merged((ord(character),) * 2 for character in characters)


_LINE_ENDS = "\n\r\u2028\u2029"
_SPACES = _of(_LINE_ENDS + "\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff")
_CLASSES = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": merged([*_SPACES, (0x2000, 0x200A)]),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_QUANTIFIERS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
_SYNTAX = functools.cache(re.compile)


@functools.lru_cache(256)
def parse(text: str) -> Pattern:
    return _Parser(text).whole()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        flags = self._take(r"\(\?[isu]+\)")
        self._flags = flags[0] if flags else ""

    def whole(self) -> Pattern:
        pattern = self._choice()
        if self._at < len(self._text):
            raise PatternError("unopened group")
        return pattern

    def _take(self, syntax: str) -> re.Match[str] | None:
        if found := _SYNTAX(syntax).match(self._text, self._at):
            self._at = found.end()
        return found

    def _choice(self) -> Pattern:
        ways = [self._series()]
        while self._take(r"\|"):
            ways.append(self._series())
        return ways[0] if len(ways) == 1 else Choice(tuple(ways))

    def _series(self) -> Pattern:
        items: list[Pattern] = []
        while not self._take(r"(?=[|)]|\Z)"):
            item = self._repeat(self._atom())
            items += item.items if isinstance(item, Series) else [item]
        return Series(tuple(items))

    def _repeat(self, item: Pattern) -> Pattern:
        # JavaScript reads Python's {,3} as text, which nobody means.
        if not (found := self._take(r"(?:([*+?])|\{(?!,?\})([0-9]{0,10})(,([0-9]{0,10}))?\})\??")):
            return item
        if found[1]:
            least, most = _QUANTIFIERS[found[1]]
        else:
            least = int(found[2] or 0)
            most = int(found[4]) if found[4] else math.inf if found[3] else least
        if least > most:
            raise PatternError("a count of repeats is out of order")
        # As a choice, it may hold an anchor.
        return Choice((item, Series(()))) if (least, most) == (0, 1) else Repeat(item, least, most)

    def _atom(self) -> Pattern:
        if found := self._take(r"\((\?(?:[:=!]|P?<\w+>))?"):
            if self._take(r"\?"):
                raise PatternError("look-behind and flags in groups are not supported")
            inner = self._choice()
            if not self._take(r"\)"):
                raise PatternError("unclosed group")
            return Lookahead(inner, found[1] == "?!") if found[1] in ("?=", "?!") else inner
        if self._take(r"\^|\\A"):
            return START
        if self._take(r"\$|\\[zZ]"):
            return END
        if self._take(r"[*+?]"):
            raise PatternError("nothing to repeat")
        if self._take(r"\\[bB]"):
            raise PatternError("word boundaries are not supported")
        if self._take(r"\."):
            return Character(inverted(() if "s" in self._flags else _of(_LINE_ENDS)))
        if found := self._take(r"\[\^?"):
            ranges = self._in_both_cases(self._class())
            return Character(inverted(ranges) if "^" in found[0] else ranges)
        return Character(self._in_both_cases(self._characters()))

    def _class(self) -> Ranges:
        ranges: set[tuple[int, int]] = set()
        while not self._take(r"\]"):
            if self._take(r"\[:\w+:\]"):
                raise PatternError("POSIX classes are not supported")
            first = self._characters()
            if _is_single(first) and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                first = ((first[0][0], self._characters()[0][0]),)
                if first[0][0] > first[0][1]:
                    raise PatternError("a range of characters is out of order")
            ranges.update(first)
        return merged(ranges)

    def _characters(self) -> Ranges:
        if found := self._take(r"\\([dDwWsS])|\\([pP])(?:\{([^}]*)\}|(\w))"):
            letter = found[1] or found[2]
            ranges = _CLASSES[letter.lower()] if found[1] else _category(found[3] or found[4])
            return inverted(ranges) if letter.isupper() else ranges
        if found := self._take(r"(?i)\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})"):
            return _of(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(
            r"\\(?:x(H{2})|u(H{4})|[xu]\{(H{1,6})\})".replace("H", "[0-9a-fA-F]")
        ):
            return _of(chr(min(int(found[1] or found[2] or found[3], 16), LAST_CHARACTER)))
        if self._take(r"\\[1-9k]"):
            raise PatternError("back-references are not supported")
        if not (found := self._take(r"(?s)\\(.)|[^\\]")):
            raise PatternError("unclosed class or escape")
        if found[1] and found[1].isascii() and found[1].isalpha() and found[1] not in _CONTROLS:
            raise PatternError(f"unknown escape {found[0]}")
        return _of(_CONTROLS.get(found[1], found[1]) if found[1] else found[0])

    def _in_both_cases(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        letters = clipped(ranges, (65, 90), (97, 122))
        return merged([*ranges, *((low ^ 32, high ^ 32) for low, high in letters)])


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _category(name: str | None) -> Ranges:
    name = {"Letter": "L", "Number": "N"}.get(name or "", name)
    ranges = merged(span for kind, span in _categories() if name and kind.startswith(name))
    if not ranges:
        raise PatternError("of Unicode's properties, only categories such as L are supported")
    return ranges


@functools.cache
def _categories() -> list[tuple[str, tuple[int, int]]]:
    spans, start = [], 0
    for kind, run in itertools.groupby(
        map(unicodedata.category, map(chr, range(LAST_CHARACTER + 1)))
    ):
        size = len(list(run))
        spans.append((kind, (start, start + size - 1)))
        start += size
    return spans


def is_found(pattern: Pattern, text: str, spend: Callable[[int], None]) -> bool:
    """`re` has another dialect, and can hold the interpreter for hours on a caller's pattern."""

    def ends(node: Pattern, starts: set[int]) -> set[int]:
        spend(1 + len(starts) // 4)
        match node:
            case Character(ranges):
                codes = ((at, ord(text[at])) for at in starts if at < len(text))
                return {at + 1 for at, code in codes if any(a <= code <= b for a, b in ranges)}
            case Anchor(is_start):
                return starts & {0 if is_start else len(text)}
            case Lookahead(item, is_negative):
                return {at for at in starts if bool(ends(item, {at})) != is_negative}
            case Choice(items):
                return set().union(*(ends(item, starts) for item in items))
            case Series(items):
                for item in items:
                    starts = starts and ends(item, starts)
                return starts
            case Repeat(item, least, most):
                for _ in range(min(least, len(text) + 1)):
                    starts = ends(item, starts)
                reached, count = set(starts), least
                while starts and count < most:
                    starts, count = ends(item, starts) - reached, count + 1
                    reached |= starts
                return reached

    return bool(ends(pattern, set(range(len(text) + 1))))
