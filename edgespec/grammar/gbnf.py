"""llama.cpp's GBNF, as Lark.

llguidance's own converter makes a lexeme of each piece, and its lexer takes the longest. That
forbids `abc` under `root ::= ("a" | "ab") "bc"`. So here a grammar without recursion is one lexeme,
and any other has a lexeme for each character.
"""

import graphlib
import itertools
import math
import re
from collections import deque
from collections.abc import Iterator

from edgespec.grammar.bare_strings import BareStrings
from edgespec.grammar.lark import Lark, literal, repeated
from edgespec.grammar.patterns import LAST_CHARACTER, PatternError, inverted, merged

_NAME = re.compile(r"[\w-]+")
_TOKEN = re.compile(
    r'\s+|#[^\r\n]*|("(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*]|\{[\d\s,]*}|::=|[\w-]+|.)', re.DOTALL
)
_CHARACTER = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|."
_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


def gbnf_rule(lark: Lark, text: str) -> str:
    return _Grammar(lark, _bodies(lark, text)).root()


def _bodies(lark: Lark, text: str) -> dict[str, list[str]]:
    """The tokens of each rule."""
    tokens = []
    for found in _TOKEN.finditer(text):
        lark.spend()
        # Each unclosed one would search all the rest.
        if found[1] in ('"', "[", "{"):
            raise PatternError(f"a {found[1]} is not closed")
        tokens += [found[1]] if found[1] else []
    starts = [at - 1 for at, token in enumerate(tokens) if token == "::="]
    if starts[:1] != [0]:
        raise PatternError("it must begin with a rule, such as root ::= in GBNF or start: in Lark")
    spans = itertools.pairwise([*starts, len(tokens)])
    bodies = {tokens[start]: tokens[start + 2 : end] for start, end in spans}
    for name in ("root", *filter(_NAME.fullmatch, itertools.chain(*bodies.values()))):
        if name not in bodies:
            raise PatternError(f"there is no rule {name[:100]}")
    return bodies


class _Grammar:
    def __init__(self, lark: Lark, bodies: dict[str, list[str]]) -> None:
        self._lark, self._bodies, self._strings = lark, bodies, BareStrings(lark)
        uses = {name: bodies.keys() & body for name, body in bodies.items()}
        try:
            graphlib.TopologicalSorter(uses).prepare()
            self._is_regular = True
        except graphlib.CycleError:
            self._is_regular = False
        self._group = lark.terminal if self._is_regular else lark.rule
        spell = str.upper if self._is_regular else str.lower
        self._names = {name: spell(lark.new_name()) for name in bodies}
        self._choices: dict[str, list[str]] = {}
        #: Repeats without limit, each with its item and least count.
        self._loops: dict[str, tuple[str, int]] = {}

    def root(self) -> str:
        for name, body in self._bodies.items():
            tokens = deque(body)
            ways = self._choices[self._names[name]] = self._ways(tokens)
            self._lark.define(self._names[name], ways)
            if tokens:
                raise PatternError(f"the rule {name[:100]} has an unopened group")
        for name, (item, least) in self._loops.items():
            self._lark.define(name, [repeated(self._group(self._once(item)), least, math.inf)])
        return self._names["root"]

    def _once(self, item: str, above: tuple[str, ...] = ()) -> str:
        """`b | c` for `b+ | c`. Repeated, they are the same, but the parser would follow every way
        to split a run of `b`, and give up within a paragraph."""
        self._lark.spend()
        if item in self._loops and self._loops[item][1] == 1:
            return self._once(self._loops[item][0], above)
        if item in self._loops and self._loops[item][1] == 0:
            return self._group(self._once(self._loops[item][0], above), '""')
        if item in self._choices and item not in above:
            return self._group(*(self._once(way, (*above, item)) for way in self._choices[item]))
        return item

    def _ways(self, tokens: deque[str]) -> list[str]:
        """Up to the end of the group."""
        ways: list[list[str]] = [[]]
        while tokens and tokens[0] != ")":
            token = tokens.popleft()
            if token == "|":
                ways.append([])
            elif ways[-1] and (token in _COUNTS or token[0] == "{"):
                ways[-1][-1] = self._repeated(ways[-1][-1], *_counts(_COUNTS.get(token, token)))
            else:
                ways[-1].append(self._item(token, tokens))
        return [" ".join(way) or '""' for way in ways]

    def _repeated(self, item: str, least: int, most: float) -> str:
        if self._is_regular or most < math.inf:
            return repeated(self._group(item), least, most)
        self._loops[name := self._lark.new_name()] = (item, least)
        return name

    def _item(self, token: str, tokens: deque[str]) -> str:
        if token == "(":
            ways = self._ways(tokens)
            if not tokens:
                raise PatternError("a group is not closed")
            tokens.popleft()
            self._choices[name := self._group(*ways)] = ways
            return name
        if token[0] == '"':
            text = [chr(_code(c)) for c in re.findall(_CHARACTER, token[1:-1], re.DOTALL)]
            pieces = ["".join(text)] if self._is_regular or not text else text
            return " ".join(map(literal, pieces))
        if token[0] == "[":
            ranges = merged(_ranges(token[1:-1].removeprefix("^")))
            return self._strings.character(inverted(ranges) if token[1] == "^" else ranges)
        if token == ".":
            return self._strings.character(((0, LAST_CHARACTER),))
        if token not in self._names:
            raise PatternError(f"{token[:100]} is out of place")
        return self._names[token]


def _counts(token: str) -> tuple[int, float]:
    if found := re.fullmatch(r"\{(\d{1,10})(,(\d{0,10}))?}", "".join(token.split())):
        least = int(found[1])
        most = int(found[3]) if found[3] else math.inf if found[2] else least
        if least <= most:
            return least, most
    raise PatternError(f"{token[:100]} is no count of repeats")


def _ranges(listed: str) -> Iterator[tuple[int, int]]:
    for first, last in re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", listed, re.DOTALL):
        if _code(first) > _code(last or first):
            raise PatternError("a range of characters is out of order")
        yield _code(first), _code(last or first)


def _code(character: str) -> int:
    if len(character) > 2:
        return min(int(character[2:], 16), LAST_CHARACTER)
    meant = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}.get(character, character[-1])
    if len(character) == 2 and meant.isalnum():
        raise PatternError(f"unknown escape {character}")
    return ord(meant)
