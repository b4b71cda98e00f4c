"""The numerals between two bounds, digit by digit.

llguidance's own ranges forbid 0.2 below 0.25, know no exponents, and never end a fraction.
"""

import itertools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from edgespec.grammar.lark import Lark, digits_between, literal

#: A number, and whether it is itself excluded.
Bound = tuple[float, bool]

# Enough for any float; and for any integer of 64 bits.
_SIGNIFICANT, _INTEGER_DIGITS = 17, 20
# Numbers are counted in units of the last place that a numeral can have.
_PLACES = 2 * _SIGNIFICANT
_ONE = 10**_PLACES
# Outside these, programs write an exponent.
_LEAST_PLAIN, _FIRST_EXPONENT = Fraction(1, 10_000), 16
# People also write 0.5e-3 and 100e6, within the range of SI's prefixes.
_MANTISSA_PLACES, _SI_RANGE = (0, -1, 1, 2), 24
_NO_SPACES = {"whitespace_flexible": False}
# A step needs a state for each remainder at each digit.
_MOST_STATES = 2500
# llguidance visits every remainder, and beyond this would give up in the middle of an answer.
_MOST_REMAINDERS = 90_000


def exact(number: float) -> Fraction:
    """As it is written, so that 0.3 is a multiple of 0.1."""
    return Fraction(repr(number))


@dataclass(frozen=True)
class Numbers:
    low: Fraction
    high: Fraction
    step: Fraction | None
    is_integer: bool

    @classmethod
    def within(
        cls, lows: Sequence[Bound], highs: Sequence[Bound], steps: Sequence[float], is_integer: bool
    ) -> "Numbers":
        fractions = [exact(step) for step in [*steps, *[1] * is_integer]]
        step = None
        if fractions:
            above = math.lcm(*(fraction.numerator for fraction in fractions))
            step = Fraction(above, math.gcd(*(fraction.denominator for fraction in fractions)))
        low = _least(lows, is_integer)
        high = -_least([(-bound, is_open) for bound, is_open in highs], is_integer)
        if step:
            low, high = math.ceil(low / step) * step, math.floor(high / step) * step
        return cls(low, high, step, is_integer)

    @property
    def is_empty(self) -> bool:
        return self.low > self.high


def _least(bounds: Sequence[Bound], is_integer: bool) -> Fraction:
    if is_integer:
        wholes = [math.floor(b) + 1 if is_open else math.ceil(b) for b, is_open in bounds]
        return Fraction(max([*wholes, 1 - 10**_INTEGER_DIGITS]))
    least = -sys.float_info.max
    for bound, is_open in bounds:
        # The next float, because 0.99999999999999999 is 1 to whoever parses it.
        near = float(max(bound, least))
        is_outside = near < bound or (is_open and near == bound)
        least = max(least, math.nextafter(near, math.inf) if is_outside else near)
    return exact(least)


class _TooManyStatesError(Exception):
    pass


def number_rule(lark: Lark, numbers: Numbers) -> str | None:
    """None if the step has too many digits for its range."""
    try:
        # A first pass, so that nothing is left in the grammar if it fails.
        if numbers.step and numbers.step.numerator > 1:
            _Numerals(Lark("trial"), numbers).terminal()
    except _TooManyStatesError:
        assert numbers.step
        return _with_a_long_step(lark, numbers) if _is_in_reach(numbers.step) else None
    return _Numerals(lark, numbers).terminal()


def _is_in_reach(step: Fraction) -> bool:
    """llguidance multiplies a step by ten until it is whole, which rounding can prevent."""
    for places, coarse in enumerate(_coarser(step)):
        if math.prod([10.0] * places, start=float(coarse)) % 1:
            return False
    return step.numerator <= _MOST_REMAINDERS


def _coarser(step: Fraction) -> Iterator[Fraction]:
    """The step of the numerals that have no decimal, one decimal, and so on."""
    for places in range(_decimals(step) + 1):
        yield Fraction(step.numerator, math.gcd(step.denominator, 10**places))


def _with_a_long_step(lark: Lark, numbers: Numbers) -> str:
    """llguidance computes remainders as it goes, and is right between whole bounds."""
    step, limit = numbers.step, 10 ** (_SIGNIFICANT - 2)
    assert step
    low, high = max(math.ceil(numbers.low), -limit), min(math.floor(numbers.high), limit)
    if low >= high:
        return _Numerals(lark, numbers, math.inf).terminal()
    bounds = {"minimum": low, "maximum": high, "x-guidance": _NO_SPACES}
    # It wants every decimal of a step written out, so each shorter numeral needs its own step.
    inner = []
    for places, coarse in enumerate(_coarser(step)):
        schema = {"type": "number" if places else "integer", "multipleOf": float(coarse), **bounds}
        if math.ceil(low / coarse) * coarse <= high:
            inner.append(f"%json {json.dumps(schema)}")
    if numbers.is_integer:
        return lark.rule(*inner)
    if step.denominator == 1:
        inner.append(rf"{inner[0]} /\.00?/")
    # Beyond the whole bounds; and near zero, where programs write an exponent.
    spans: list[tuple[Fraction | int, Fraction | int]] = [
        (low - 1, low),
        (high, high + 1),
        (-_LEAST_PLAIN, _LEAST_PLAIN),
    ]
    rests = [
        replace(numbers, low=max(numbers.low, Fraction(a)), high=min(numbers.high, Fraction(b)))
        for a, b in spans
    ]
    ways = [way for rest in rests for way in _Numerals(lark, rest, math.inf).ways()]
    return lark.rule(*inner, *([lark.terminal(*ways)] if ways else []))


class _Numerals:
    def __init__(self, lark: Lark, numbers: Numbers, most_states: float = _MOST_STATES) -> None:
        self._lark, self._numbers, self._most_states = lark, numbers, most_states
        self._states: dict[tuple[int, ...], str | None] = {}

    def terminal(self) -> str:
        return self._lark.terminal(*self.ways())

    def ways(self) -> Iterator[str]:
        low, high = self._numbers.low, self._numbers.high
        if low <= 0 <= high:
            yield '"0"' if self._numbers.is_integer else rf"/-?0(\.0{{1,{_SIGNIFICANT}}})?/"
        for sign, least, most in (("", low, high), ('"-" ', -high, -low)):
            least = max(least, self._numbers.step or exact(math.ulp(0)))
            if least > most:
                continue
            ways = list(self._plain(least, most))
            for first in () if self._numbers.is_integer else _MANTISSA_PLACES:
                ways += self._scaled(first, least, most)
            if ways:
                yield sign + self._lark.terminal(*ways)

    def _plain(self, low: Fraction, high: Fraction) -> Iterator[str]:
        step, is_integer = self._numbers.step, self._numbers.is_integer
        for first in range(max(_place(low), -_SIGNIFICANT), min(_place(high), _INTEGER_DIGITS) + 1):
            last = 0 if is_integer else first + 1 - _SIGNIFICANT
            if step and not is_integer:
                # The step ends the numeral, after two zeros at most.
                places = _decimals(step)
                last = max(-places - 2, last if places >= _SIGNIFICANT - 2 else -_PLACES)
            if digits := self._from(first, last, low, high, step):
                yield _with_zeros(first, digits)

    def _scaled(self, first: int, low: Fraction, high: Fraction) -> Iterator[str]:
        """With an exponent, after a mantissa whose first digit has the weight 10^first."""
        step, least, most = self._numbers.step, _place(low) - first, _place(high) - first

        def mantissa(exponent: int) -> str | None:
            last = 1 - _SIGNIFICANT
            # What only people write has few digits, and under a step each costs many states.
            if first:
                last = first - (2 if step else 5)
            elif step and 0 <= exponent < _FIRST_EXPONENT:
                last = -1
            if not step and least < exponent < most:
                weight = 10 ** (first + _PLACES)
                return self._digits(first, last, weight, 10 * weight - 1, 1, 0)
            scale = Fraction(10) ** exponent
            return self._from(first, last, low / scale, high / scale, step and step / scale)

        reach = _SI_RANGE if first else sys.maxsize
        candidates = range(max(least, -reach), min(most, reach) + 1)
        for digits, run in itertools.groupby(candidates, key=mantissa):
            if digits:
                exponents = list(run)
                suffix = f"/[eE]({_exponents(exponents[0], exponents[-1])})/"
                yield f"{_with_zeros(first, digits)} {suffix}"

    def _from(
        self, first: int, last: int, low: Fraction, high: Fraction, step: Fraction | None
    ) -> str | None:
        """The numerals whose first significant digit has the weight 10^first."""
        weight = 10 ** (first + _PLACES)
        least = max(math.ceil(low * _ONE), weight)
        most = min(math.floor(high * _ONE), 10 * weight - 1)
        # A step that every numeral meets costs no states.
        modulus = (step * _ONE).numerator if step else 1
        modulus = 1 if 10 ** (last + _PLACES) % modulus == 0 else modulus
        return self._digits(first, last, least, most, modulus, 0)

    def _digits(
        self, place: int, last: int, low: int, high: int, modulus: int, owed: int
    ) -> str | None:
        """The digits from `place` on, worth `low` to `high` and `owed` modulo `modulus`."""
        if low + (owed - low) % modulus > high:
            return None
        state = (place, last, low, high, modulus, owed)
        if state not in self._states:
            self._lark.spend(10)
            if len(self._states) > self._most_states and modulus > 1:
                raise _TooManyStatesError
            ways = list(self._choices(*state))
            self._states[state] = self._lark.terminal(*ways) if ways else None
        return self._states[state]

    def _choices(
        self, place: int, last: int, low: int, high: int, modulus: int, owed: int
    ) -> Iterator[str]:
        weight = 10 ** (place + _PLACES)
        is_free = (low, high, modulus) == (0, 10 * weight - 1, 1)
        if (is_free or high == 0) and place >= last:
            yield _any_digits("[0-9]" if is_free else "0", place, last)
            return
        followers: dict[str, str] = {}
        for digit in range(low // weight, (high // weight if place >= last else 0) + 1):
            worth = digit * weight
            rest = (
                max(low - worth, 0),
                min(high - worth, weight - 1),
                modulus,
                (owed - worth) % modulus,
            )
            may_end = place <= 0 and rest[0] == rest[3] == 0
            more = self._digits(place - 1, last, *rest) if place > min(last, 0) else None
            if more:
                more = f'("." {more})' if place == 0 else more
                more += "?" if may_end else ""
            if more or may_end:
                followers[more or ""] = followers.get(more or "", "") + str(digit)
        for follower, digits in followers.items():
            yield f"/[{digits}]/ {follower}"


def _with_zeros(first: int, digits: str) -> str:
    return digits if first >= 0 else f"{literal('0.' + '0' * (-first - 1))} {digits}"


def _any_digits(digit: str, place: int, last: int) -> str:
    if place < 0:
        return f"/{digit}{{1,{place - last + 1}}}/"
    if last >= 0:
        return f"/{digit}{{{place - last + 1}}}{'0' * last}/"
    return rf"/{digit}{{{place + 1}}}(\.{digit}{{1,{-last}}})?/"


def _decimals(step: Fraction) -> int:
    return next(n for n in itertools.count() if 10**n % step.denominator == 0)


def _place(number: Fraction) -> int:
    """Of its first significant digit."""
    place = len(str(number.numerator)) - len(str(number.denominator))
    return place if number >= Fraction(10) ** place else place - 1


def _exponents(low: int, high: int) -> str:
    return "|".join(
        sign + digits_between(max(least, 0), min(most, 10**width - 1), width)
        for sign, least, most in ((r"\+?", low, high), ("-", -high, -low))
        for width in (1, 2, 3)
        if max(least, 0) <= min(most, 10**width - 1)
    )
