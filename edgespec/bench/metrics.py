"""The figures of one method on one set of questions. docs/bench.md defines them."""

import collections
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgespec.bench.turn import Turn
from edgespec.device.monitor import SHORTEST_RELIABLE_S

#: [repeat][question][turn]
Runs = Sequence[Sequence[Sequence[Turn]]]


@dataclass(frozen=True)
class Figures:
    questions: int
    tokens_per_s: float
    decode_tokens_per_s: float | None
    speed_up: float | None
    speed_up_std: float | None
    decode_speed_up: float | None
    decode_speed_up_quartiles: list[float] | None
    mean_accepted: float | None
    accept_lengths: dict[int, int]
    ttft_s: float
    peak_memory_bytes: int | None
    identical_answers: int
    answers: int
    looping_share: float
    watts: float | None
    joules_per_token: float | None
    throttled_share: float | None


def figures(runs: Runs, baseline: Runs) -> Figures:
    turns = [turn for run in runs for question in run for turn in question]
    rates = [statistics.fmean(map(_rate, run)) for run in runs]
    recounted = [
        statistics.fmean(_rate(q, lambda t: t.recounted_tokens) for q in run) for run in baseline
    ]
    speed_ups = [v / b for v, b in zip(rates, recounted, strict=True) if b > 0]
    if runs is baseline:
        speed_ups = [1.0] * len(runs)
    pairs = [pair for both in zip(runs, baseline, strict=True) for pair in zip(*both, strict=True)]
    decoding = [
        (v, b) for ours, base in pairs if (v := _decode_rate(ours)) and (b := _decode_rate(base))
    ]
    decode_rate, base_rate = (_mean([pair[side] for pair in decoding]) for side in (0, 1))
    ratios = [v / b for v, b in decoding]
    lengths = [length for turn in turns for length in turn.accept_lengths]
    measured = [t for t in turns if t.watts is not None and t.wall_time >= SHORTEST_RELIABLE_S]
    joules = sum((turn.watts or 0) * turn.wall_time for turn in measured)
    return Figures(
        questions=len(runs[0]),
        tokens_per_s=statistics.fmean(rates),
        decode_tokens_per_s=decode_rate,
        speed_up=_mean(speed_ups),
        speed_up_std=statistics.stdev(speed_ups) if len(speed_ups) > 1 else None,
        decode_speed_up=decode_rate and base_rate and decode_rate / base_rate,
        decode_speed_up_quartiles=statistics.quantiles(ratios, method="inclusive")
        if len(ratios) > 1
        else None,
        mean_accepted=_mean(lengths),
        accept_lengths=dict(sorted(collections.Counter(lengths).items())),
        ttft_s=statistics.median(turn.ttft_s for turn in turns),
        peak_memory_bytes=max(turn.peak_memory_bytes or 0 for turn in turns) or None,
        identical_answers=sum([t.text for t in a] == [t.text for t in b] for a, b in pairs),
        answers=len(pairs),
        looping_share=statistics.fmean(any(t.loops for t in ours) for ours, _ in pairs),
        watts=joules / sum(turn.wall_time for turn in measured) if measured else None,
        joules_per_token=joules / sum(turn.new_tokens for turn in measured) if measured else None,
        throttled_share=_mean([turn.throttled for turn in turns if turn.throttled is not None]),
    )


def _rate(turns: Sequence[Turn], count: Callable[[Turn], int] = lambda t: t.new_tokens) -> float:
    return sum(map(count, turns)) / sum(turn.wall_time for turn in turns)


def _decode_rate(turns: Sequence[Turn]) -> float | None:
    seconds = sum(turn.wall_time - turn.ttft_s for turn in turns)
    tokens = sum(max(0, turn.new_tokens - turn.first_tokens) for turn in turns)
    return tokens / seconds if seconds > 0 else None


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
