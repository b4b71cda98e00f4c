"""Checking that an option is a number within its range."""

import math
import numbers

from edgespec.errors import OptionError

_WITHOUT_FLAG = ("logit_bias", "logprobs", "dimensions", "truncate", "truncate_prompt_tokens")


def check_integer(name: str, value: object, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= lowest and (highest is None or number <= highest):
            return number
    allowed = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
    raise OptionError(f"{_spellings(name)} is {value!r}; give a whole number {allowed}.")


def check_number(
    name: str, value: object, lowest: float, highest: float = math.inf, *, exclusive: bool = False
) -> float:
    """With `exclusive`, `lowest` itself is refused."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        above = number > lowest if exclusive else number >= lowest
        if math.isfinite(number) and above and number <= highest:
            return number
    allowed = f"above {lowest:g}" if exclusive else f"of at least {lowest:g}"
    if math.isfinite(highest):
        allowed += f" and at most {highest:g}"
    raise OptionError(f"{_spellings(name)} is {value!r}; give a number {allowed}.")


def _spellings(name: str) -> str:
    return name if name in _WITHOUT_FLAG else f"{name} (--{name.replace('_', '-')})"
