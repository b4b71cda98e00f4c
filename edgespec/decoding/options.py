"""The options of one answer, checked and completed from the bundle's defaults."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from edgespec.bundle.manifest import SamplingDefaults
from edgespec.errors import OptionError, check_integer, check_number
from edgespec.sampling import Sampling


class AnswerKeywords(TypedDict, total=False):
    """None stands for the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    cactus_delta: float | None


@dataclass(frozen=True)
class AnswerOptions:
    sampling: Sampling
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    #: 0 where it would change nothing.
    cactus_delta: float = 0.0


def resolve_options(keywords: AnswerKeywords, defaults: SamplingDefaults) -> AnswerOptions:
    if unknown := sorted(keywords.keys() - AnswerKeywords.__annotations__.keys()):
        known = ", ".join(AnswerKeywords.__annotations__)
        raise OptionError(f"There is no option {unknown[0]!r}; choose from {known}.")
    given = {name: value for name, value in keywords.items() if value is not None}
    values = {**vars(defaults), "seed": secrets.randbits(32), **given}
    sampling = Sampling(
        temperature=check_number("temperature", values["temperature"], 0),
        top_k=check_integer("top_k", values["top_k"], 0, 2**31 - 1),
        top_p=check_number("top_p", values["top_p"], 0, 1, exclusive=True),
        min_p=check_number("min_p", values["min_p"], 0, 1),
        repetition_penalty=check_number(
            "repetition_penalty", values["repetition_penalty"], 0.01, 100
        ),
        seed=check_integer("seed", values["seed"], 0, 2**64 - 1),
    )
    limit = check_integer("max_tokens", given["max_tokens"], 1) if "max_tokens" in given else None
    delta = check_number("cactus_delta", given.get("cactus_delta", 0), 0)
    stop = _stop_strings(given.get("stop", ()))
    return AnswerOptions(sampling, limit, stop, delta if sampling.temperature else 0.0)


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(s, str) and s for s in strings):
        raise OptionError(f"stop (--stop) is {stop!r}; give one or more strings, none empty.")
    return tuple(strings)
