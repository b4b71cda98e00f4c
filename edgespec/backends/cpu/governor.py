"""How many threads decoding uses, when other programs or a quota leave it fewer cores."""

from collections import Counter
from dataclasses import dataclass, field

# Two periods of a cgroup's quota.
_WINDOW_S = 0.2
# So that two windows have some sizes of tree in common.
_LEAST_STEPS = 6
# Threads spin, so on a free machine each takes a whole core.
_MISSING_CORES = 0.2
# A further thread costs power, so it must save this much of a step.
_LEAST_GAIN = 1.03
_LONGEST_PAUSE = 32


@dataclass
class _Window:
    """The steps at one count of threads, by their rows."""

    threads: int
    steps: Counter[int] = field(default_factory=Counter)
    seconds: dict[int, float] = field(default_factory=dict)
    total_s: float = 0
    cpu_s: float = 0

    def time_over(self, other: "_Window") -> float | None:
        """Over the steps that they have in common."""
        common = (self.steps & other.steps).items()
        own, others = (
            sum(count * window.seconds[rows] / window.steps[rows] for rows, count in common)
            for window in (self, other)
        )
        return own / others if others else None


class ThreadGovernor:
    """Tries fewer threads when they do not get their cores, and one more when they do."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._window = _Window(most)
        self._before_trial: _Window | None = None
        # In windows. It doubles with each trial that fails.
        self._pause = self._wait = 1
        self._fewer_failed = False

    @property
    def threads(self) -> int:
        return self._window.threads

    def record(self, rows: int, seconds: float, cpu_seconds: float) -> None:
        window = self._window
        window.steps[rows] += 1
        window.seconds[rows] = window.seconds.get(rows, 0) + seconds
        window.total_s += seconds
        window.cpu_s += cpu_seconds
        if window.total_s >= _WINDOW_S and window.steps.total() >= _LEAST_STEPS:
            before, self._before_trial = self._before_trial, None
            self._window = _Window(self._judge(window, before) if before else self._next(window))

    def _next(self, window: _Window) -> int:
        self._wait -= 1
        if self._wait > 0:
            return window.threads
        cores = window.cpu_s / window.total_s
        # A small, lasting shortfall, such as a hypervisor's share, must not hold the count down.
        may_grow = self._fewer_failed and window.threads < self._most
        if cores < window.threads - _MISSING_CORES and window.threads > 1 and not may_grow:
            trial = max(1, min(round(cores), window.threads - 1))
        else:
            trial = min(window.threads + 1, self._most)
        if trial != window.threads:
            self._before_trial = window
        return trial

    def _judge(self, trial: _Window, before: _Window) -> int:
        fewer, more = sorted((trial, before), key=lambda window: window.threads)
        if (gain := fewer.time_over(more)) is None:
            self._wait = self._pause
            return before.threads
        winner = more if gain > _LEAST_GAIN else fewer
        self._fewer_failed = winner is more
        self._wait = self._pause = 1 if winner is trial else min(2 * self._pause, _LONGEST_PAUSE)
        return winner.threads
