"""Decoding with a new head against the default without one, on this machine."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from edgespec.decoding.results import Result
from edgespec.drafters.merged import MergedRacer
from edgespec.drafters.select import DEFAULT_DRAFTER
from edgespec.load_options import LoadOptions
from edgespec.loading import open_factory

_ANSWER_TOKENS, _WARM_UP_TOKENS = 128, 16


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float
    tokens_per_step: float


@dataclass(frozen=True)
class Comparison:
    prompts: int
    without_head: Speed
    with_head: Speed


def compare_speed(
    bundle: Path, head: Path, prompts: Sequence[list[int]], seconds: float, options: LoadOptions
) -> Comparison | None:
    """None if no answer was long enough to time. The two take turns to go first."""
    if not prompts:
        return None
    with contextlib.closing(
        open_factory(bundle, dataclasses.replace(options, draft_head=head))
    ) as factory:
        results: tuple[list[Result], list[Result]] = [], []
        models = (factory.model(name, None) for name in (DEFAULT_DRAFTER, MergedRacer.name))
        sides = list(zip(models, results, strict=True))
        for model, _ in sides:
            model.generate([0], raw=True, max_tokens=_WARM_UP_TOKENS, temperature=0)
        end = monotonic() + seconds
        for prompt in prompts:
            for model, own in sides:
                # Both use one copy of the model, and so one KV cache.
                model.forget_cache()
                own.append(
                    model.generate(prompt, raw=True, max_tokens=_ANSWER_TOKENS, temperature=0)
                )
            sides.reverse()
            if monotonic() > end:
                break
    before, after = map(_speed, results)
    return Comparison(len(results[0]), before, after) if before and after else None


def _speed(results: Sequence[Result]) -> Speed | None:
    """Without the prefill, as `run` reports it."""
    timed = [(r.mean_accepted * r.steps, r.decode_tokens_per_s) for r in results]
    tokens = sum(count for count, _ in timed)
    seconds = sum(count / rate for count, rate in timed if rate)
    return Speed(tokens / seconds, tokens / sum(r.steps for r in results)) if seconds else None
