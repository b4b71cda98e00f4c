"""Steps and parts of steps to time. Times are on the host's clock, which the emulator has too."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.device import Device, Launch
from edgespec.backends.cuda.executor import PlanExecutor
from edgespec.backends.cuda.tuning import Tuning
from edgespec.bundle.ops import (
    Gate,
    Head,
    Linear,
    Norm,
    Operator,
    SharedAttention,
    TreeAttention,
    TreeConvolution,
    TreeDeltaNet,
)
from edgespec.decoding.row_costs import bushy_tree
from edgespec.selftest.timing import take_turns
from edgespec.tree import MAX_TREE_ROWS, Tree

Key = TypeVar("Key")
Timer = Callable[[], float]

KINDS: dict[str, set[type[Operator]]] = {
    "products": {Linear},
    "attention": {TreeAttention, SharedAttention},
    "convolution": {TreeConvolution},
    "delta_net": {TreeDeltaNet},
    "norms_and_gates": {Norm, Gate},
    "head": {Head},
}
# Long enough that a wait's own cost does not count.
_BURST_S, _MOST_REPEATS = 0.01, 100
SPIN_S = 0.05


def random_tokens(backend: GpuBackend, count: int, seed: int = 0) -> list[int]:
    tokens = np.random.default_rng(seed).integers(backend.vocab_size, size=count)
    return [int(token) for token in tokens]


def draft(backend: GpuBackend, rows: int) -> Tree:
    return Tree(random_tokens(backend, rows, seed=1), bushy_tree(rows).parents)


def run_step(backend: GpuBackend, rows: int) -> None:
    """The device keeps its Step, which the launches of `part_timer` then read."""
    if rows <= MAX_TREE_ROWS:
        backend.verify(draft(backend, rows))
    else:
        backend.prefill(random_tokens(backend, rows, seed=1), 0)


def without_overlap(tuning: Tuning) -> Tuning:
    return replace(tuning, steps={n: replace(s, overlaps=False) for n, s in tuning.steps.items()})


def medians(timers: Mapping[Key, Timer], seconds: float) -> dict[Key, float]:
    """They take turns. A rehearsal has no seconds, and calls each once."""
    return take_turns(timers, seconds) if seconds else {key: t() for key, t in timers.items()}


def burst_timer(enqueue: Callable[[], object], wait: Callable[[], object]) -> Timer:
    """Gives the seconds of one `enqueue`, from as many in a row as the last timing suggests."""
    last = _BURST_S

    def seconds() -> float:
        nonlocal last
        repeats, start = min(max(round(_BURST_S / last), 1), _MOST_REPEATS), time.perf_counter()
        for _ in range(repeats):
            enqueue()
        wait()
        last = (time.perf_counter() - start) / repeats
        return last

    return seconds


def graph_timer(device: Device, launches: Iterable[Launch]) -> Timer:
    """The device must be current, here and when the timer is called."""

    def enqueue() -> None:
        for launch in launches:
            device.launch(launch)

    graph = device.capture(enqueue)
    return burst_timer(lambda: device.replay(graph), lambda: device.wait(SPIN_S))


def part_timer(backend: GpuBackend, rows: int, kind: str, tuning: Tuning | None = None) -> Timer:
    """Of one kind of operator over all layers, whose weights together are too large for L2."""
    assert isinstance(backend.executor, PlanExecutor)
    tuning = tuning or backend.tuning
    by_operator = backend.executor.launches(backend.shape(tuning, tuning.graph_for(rows)))
    pairs = zip(backend.plan.operators, by_operator, strict=True)
    first, *others = (each for op, some in pairs if op.kind in KINDS[kind] for each in some)
    return graph_timer(backend.device, [replace(first, overlaps=False), *others])
