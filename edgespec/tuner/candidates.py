"""What the tuner tries: one setting at a time, against the best tuning so far."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from edgespec.backends.cuda.tuning import OPTIONAL_STEP_ROWS, STEP_ROWS, Tuning
from edgespec.tree import MAX_CHUNK_ROWS

_STEP_SETTINGS: dict[str, tuple[float, ...]] = {
    "warp_tiles": (1, 2),
    "stages": (2, 3, 4, 6),
    "hands_over": (True, False),
    "attention_blocks": (1, 2, 4),
    "overlaps": (True, False),
    "prefetch_share": (0.0, 0.125, 0.5),
}
_PREFILL_ROWS = (128, 256, MAX_CHUNK_ROWS)
_SPINS_S = (0.0, 0.003, 0.015)
_SPLIT_FACTORS = (0.5, 1, 2, 4)
#: One splitting serves all sizes, so it is judged at a usual one.
_USUAL_ROWS = 8


@dataclass(frozen=True)
class Contest:
    setting: str
    #: Of the step that is timed. MAX_CHUNK_ROWS stands for a prompt.
    rows: int
    entrants: Callable[[Tuning], list[Tuning]]
    moves_bits: bool = False


def contests(module_multiprocessors: int, *, splits: bool) -> Iterator[Contest]:
    if splits:
        values = [max(1, round(factor * module_multiprocessors)) for factor in _SPLIT_FACTORS]
        yield _of_all("split_multiprocessors", _USUAL_ROWS, values, moves_bits=True)
    # Prompts come first. Even their fewest rounds can overrun, and the rest then take less time.
    yield _of_all("prefill_rows", MAX_CHUNK_ROWS, _PREFILL_ROWS)
    for rows in reversed(STEP_ROWS):
        for setting in _STEP_SETTINGS:
            yield Contest(setting, rows, functools.partial(_with_each_value, rows, setting))
    for rows in OPTIONAL_STEP_ROWS:
        yield Contest("graph", rows, functools.partial(_with_graph, rows))
    yield _of_all("spin_s", 1, _SPINS_S)


def most_demanding(start: Tuning, module_multiprocessors: int, *, splits: bool) -> list[Tuning]:
    """Tunings whose memory is enough for any that the contests can lead to."""
    for rows in OPTIONAL_STEP_ROWS:
        (start,) = _with_graph(rows, start)
    splittings = [start]
    for contest in contests(module_multiprocessors, splits=splits):
        splittings += contest.entrants(start) if contest.moves_bits else []
    return [
        replace(t, steps={n: replace(s, attention_blocks=int(blocks)) for n, s in t.steps.items()})
        for t in splittings
        for blocks in _STEP_SETTINGS["attention_blocks"]
    ]


def _of_all(setting: str, rows: int, values: Sequence[float], moves_bits: bool = False) -> Contest:
    def entrants(best: Tuning) -> list[Tuning]:
        return [replace(best, **{setting: value}) for value in values]  # type: ignore[arg-type]

    return Contest(setting, rows, entrants, moves_bits)


def _with_each_value(rows: int, setting: str, best: Tuning) -> list[Tuning]:
    steps = (replace(best.steps[rows], **{setting: v}) for v in _STEP_SETTINGS[setting])  # type: ignore[arg-type]
    return [best.with_step(rows, step) for step in steps]


def _with_graph(rows: int, best: Tuning) -> list[Tuning]:
    return [best.with_step(rows, best.steps[best.graph_for(rows)])]
