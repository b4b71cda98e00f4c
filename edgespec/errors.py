"""Errors that a user can act on. Each message is one sentence with the cause and the remedy."""

import importlib
import math
import numbers
from typing import Any


class EdgespecError(Exception):
    """The base of all errors that edgespec raises on purpose."""


class OptionError(EdgespecError, ValueError):
    """An option is unknown or out of range."""


class PromptError(EdgespecError, ValueError):
    """A prompt is empty, too long or malformed."""


class PromptTooLongError(PromptError):
    """A prompt leaves no room for an answer."""


class SchemaError(OptionError):
    """A JSON schema is malformed, or cannot be enforced."""


class BundleError(EdgespecError):
    """A bundle is missing, damaged or from a newer release."""


class ExportError(EdgespecError):
    """A checkpoint cannot be read or is not supported."""


class DataError(EdgespecError):
    """A file of questions, text or drafter state is malformed, or is for another model."""


class BackendError(EdgespecError):
    """A backend cannot run, or computed something impossible."""


class ResourceError(EdgespecError):
    """There is too little memory or disk, or a folder cannot be written."""


class TooLittleMemoryError(ResourceError):
    """Closing another program could help."""


class SetupError(EdgespecError):
    """A package or a program is missing, or installing failed."""


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"{needed_by} cannot work without {error.name or module}; "
            f"run `pip install '.[{extra}]'` in edgespec's folder."
        ) from error


def first_line(error: BaseException | str) -> str:
    """A library's message, cut down so that it fits inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__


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
    return f"{name} (--{name.replace('_', '-')})"
