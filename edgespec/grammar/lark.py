"""The text of a grammar in llguidance's Lark, as it grows."""

import itertools
import json
from collections.abc import Iterable

from edgespec.errors import SchemaError

TOO_COSTLY = "The schema takes too much time or memory to compile; simplify it."
# A step takes a few microseconds.
_MOST_STEPS = 300_000
# llguidance counts repeats in 32 bits, and no answer is that long.
_ENDLESS = 2**31 - 1


class Lark:
    """Equal definitions share a name. Names keep nesting shallow, which llguidance limits."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._numbers, self._steps = prefix, itertools.count(), 0
        self._names: dict[tuple[str, bool], str] = {}
        self.lines: list[str] = []

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise SchemaError(TOO_COSTLY)

    def new_name(self) -> str:
        return f"{self._prefix}_{next(self._numbers)}"

    def define(self, name: str, ways: Iterable[str]) -> None:
        self.lines.append(f"{name}: {' | '.join(ways)}")
        self.spend(len(self.lines[-1]) // 16)

    def rule(self, *ways: str) -> str:
        return self._named(ways, is_terminal=False)

    def terminal(self, *ways: str) -> str:
        return self._named(ways, is_terminal=True)

    def lazy_rule(self, body: str) -> str:
        """One lexeme, which ends at its first match and then wins over others."""
        if (key := (f"[lazy]{body}", False)) not in self._names:
            self._names[key] = self.new_name()
            self.define(f"{self._names[key]}[lazy]", [body])
        return self._names[key]

    def _named(self, ways: Iterable[str], is_terminal: bool) -> str:
        body = " | ".join(dict.fromkeys(ways))
        if (body, is_terminal) not in self._names:
            name = self.new_name().upper() if is_terminal else self.new_name()
            self._names[body, is_terminal] = name
            self.define(name, [body])
        return self._names[body, is_terminal]


def literal(text: str) -> str:
    return json.dumps(text)


def repeated(item: str, least: int, most: float) -> str:
    if least >= _ENDLESS:
        raise SchemaError(TOO_COSTLY)
    if most == 0:
        return '""'
    return f"{item}{{{least},{'' if most >= _ENDLESS else int(most)}}}"


def digits_between(low: int, high: int, width: int, base: int = 10) -> str:
    """A regular expression for the numerals of exactly that width."""
    if width == 0:
        return ""
    size, ways = base ** (width - 1), []
    spans = [
        (digit, max(low - digit * size, 0), min(high - digit * size, size - 1))
        for digit in range(low // size, high // size + 1)
    ]
    for rest, group in itertools.groupby(spans, key=lambda span: span[1:]):
        firsts = "".join(f"{d:x}{d:X}" if d > 9 else str(d) for d, *_ in group)
        firsts = firsts.replace("0123456789", "0-9").replace("aAbBcCdDeEfF", "a-fA-F")
        ways.append(f"[{firsts}]{digits_between(rest[0], rest[1], width - 1, base)}")
    return ways[0] if len(ways) == 1 else f"({'|'.join(ways)})"
