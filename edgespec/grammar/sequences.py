"""Rules that remember what was written, in the 64 bits of llguidance's parametric rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from edgespec.grammar.lark import Lark, repeated
from edgespec.grammar.notations import Notation

#: The keys or items that get a bit each. A counter takes the other bits.
MOST_TRACKED = 54
_COUNTER, _MOST_COUNTED = "[54:64]", 1023


@dataclass(frozen=True)
class Members:
    """Of an object. Each is a key, its colon and its value."""

    #: Required, and in this order at the start, so that their keys are forced.
    leading: Sequence[str]
    required: Sequence[str]
    optional: Sequence[str]
    #: Whose keys are not listed.
    others: Sequence[str]


def members_rule(
    lark: Lark, notation: Notation, members: Members, least: int, most: float
) -> Iterator[str]:
    """An object with `least` to `most` members."""
    count = len(members.leading) + len(members.required)
    least, most = max(least - count, 0), most - count
    if least > most or (not members.others and least > len(members.optional)):
        return
    leading = f" {notation.comma} ".join(members.leading)
    if members.required or members.optional:
        first, later = _in_any_order(lark, notation, members, least, most)
        yield f"{notation.opening} {leading} {later if leading else first}::0"
        return
    rest = ""
    if members.others and most:
        other = lark.rule(*members.others)
        further = lark.rule(f"{notation.comma} {other}")
        if leading:
            rest = repeated(further, least, most)
        else:
            more = repeated(further, max(least - 1, 0), most - 1)
            rest = lark.rule(f"{other} {more}") + "?" * (least == 0)
    yield f"{notation.opening} {leading} {rest} {notation.closing}"


def _in_any_order(
    lark: Lark, notation: Notation, members: Members, least: int, most: float
) -> tuple[str, str]:
    first, later = lark.new_name(), lark.new_name()
    listed, count = [*members.required, *members.optional], len(members.required)
    bits = min(len(listed), MOST_TRACKED)

    def at_least(total: int) -> str:
        """Of members that are not required: some have a bit, and the others are counted."""
        ways = []
        for flagged in range(min(total, bits - count) + 1):
            counted = f"ge({_COUNTER}, {min(total - flagged, _MOST_COUNTED)})"
            ways.append(
                f"and(bit_count_ge([{count}:{bits}], {flagged}), {counted})" if flagged else counted
            )
        return _joined("or", ways)

    room = [f"not({at_least(int(most))})"] if most < math.inf else []
    may_end = [f"is_ones([0:{count}])"] * bool(count) + [at_least(least)] * bool(least)
    steps = [
        (f"{member} {later}::set_bit({bit})", [f"bit_clear({bit})", *room * (bit >= count)])
        for bit, member in enumerate(listed[:bits])
    ]
    # A listed key that may repeat is better than one that is lost.
    steps += [
        (f"{member} {later}::incr({_COUNTER})", room)
        for member in [*listed[bits:], *members.others]
    ]
    _define(lark, first, later, steps, may_end, notation.comma, notation.closing)
    return first, later


def distinct_items(
    lark: Lark, comma: str, items: Sequence[str], least: int, most: float
) -> Iterator[str]:
    """An array in which each of `items` comes once at most."""
    if least <= len(items):
        first, later = lark.new_name(), lark.new_name()
        room = f"bit_count_lt(_, {int(min(most, len(items)))})"
        steps = [
            (f"{item} {later}::set_bit({bit})", [room, f"bit_clear({bit})"])
            for bit, item in enumerate(items)
        ]
        _define(lark, first, later, steps, [f"bit_count_ge(_, {least})"], comma, '"]"')
        yield f'"[" {first}::0'


def _define(
    lark: Lark,
    first: str,
    later: str,
    steps: Sequence[tuple[str, list[str]]],
    may_end: list[str],
    comma: str,
    closing: str,
) -> None:
    # Each step holds its own comma, so that none is allowed where no step can follow.
    for name, before in ((first, ""), (later, comma)):
        ways = [(closing, may_end), *((f"{before} {step}", tests) for step, tests in steps)]
        lark.define(f"{name}::_", (f"{way} %if {_joined('and', tests)}" for way, tests in ways))


def _joined(operator: str, tests: Sequence[str]) -> str:
    """As a balanced tree, since llguidance limits nesting."""
    if len(tests) < 2:
        return tests[0] if tests else "true"
    half = len(tests) // 2
    return f"{operator}({_joined(operator, tests[:half])}, {_joined(operator, tests[half:])})"
