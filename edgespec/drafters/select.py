"""Choosing a drafter by name."""

from collections.abc import Callable

from edgespec.drafters.base import Drafter
from edgespec.drafters.plain import NoDrafter
from edgespec.drafters.racer import Racer
from edgespec.errors import OptionError

DEFAULT_DRAFTER = Racer.name

_BY_NAME: dict[str, Callable[[int], Drafter]] = {
    NoDrafter.name: lambda vocab_size: NoDrafter(),
    Racer.name: Racer,
}


def drafter_factory(name: str) -> Callable[[int], Drafter]:
    """A function from the vocabulary's size to a new drafter."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise OptionError(f"There is no drafter {name!r}; choose from {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
