"""What steps of 1 to 64 rows cost, beside the speed at which the device can only read."""

import contextlib
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from edgespec.backends.base import Backend
from edgespec.backends.builder import Builder
from edgespec.bundle.operators import Graph, Head, Linear, SparseExperts
from edgespec.bundle.tensors import WEIGHT_BITS, Matrix
from edgespec.decoding.row_costs import bushy_tree, time_step
from edgespec.selftest.shapes import Shape
from edgespec.tree import MAX_CHUNK_ROWS, Tree

CONTEXT = 256
ROWS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)

# A Jetson's clocks take a while to rise.
_WARM_UP_S = 1.0
_BUDGET_S = 5.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 100


@dataclass(frozen=True)
class StepTime:
    rows: int
    milliseconds: float
    #: Over the time of one row.
    cost: float
    expert_share: float | None


@dataclass(frozen=True)
class Timing:
    """Times are medians on the host's clock, so they include the launch and the wait."""

    context: int
    weight_bytes_per_step: int
    bandwidth_bytes_per_s: float | None
    #: A one-row step's weights per second, over the bandwidth.
    bandwidth_share: float | None
    steps: list[StepTime]
    prefill_tokens_per_s: float


def weight_bytes_per_step(graph: Graph, expert_share: float) -> int:
    def size(*matrices: Matrix) -> int:
        return sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors)

    sparse = [op for op in graph.operators if isinstance(op, SparseExperts)]
    dense = size(*(op.weight for op in graph.operators if isinstance(op, Linear | Head)))
    return dense + round(
        sum(size(op.router) + expert_share * size(op.up, op.down) for op in sparse)
    )


def measure(builder: Builder, shape: Shape, weights: str, folder: Path) -> Timing:
    model = shape.model(folder, WEIGHT_BITS[weights])
    with contextlib.closing(model.open(builder, 2 * MAX_CHUNK_ROWS)) as backend:
        prompt = model.random.integers(model.vocab_size, size=MAX_CHUNK_ROWS).tolist()
        backend.append(prompt[:CONTEXT])
        trees = {rows: Tree(prompt[-rows:], bushy_tree(rows).parents) for rows in ROWS}
        seconds = _time_steps(backend, trees)
        shares = {rows: _expert_share(backend, tree) for rows, tree in trees.items()}
        bandwidth = backend.read_bandwidth()
        prefill = statistics.median(_time_prefill(backend, prompt) for _ in range(_LEAST_ROUNDS))
    step_bytes = weight_bytes_per_step(model.graph, shares[1] or 0)
    return Timing(
        context=CONTEXT,
        weight_bytes_per_step=step_bytes,
        bandwidth_bytes_per_s=bandwidth,
        bandwidth_share=bandwidth and step_bytes / seconds[1] / bandwidth,
        steps=[
            StepTime(rows, 1e3 * s, s / seconds[1], shares[rows]) for rows, s in seconds.items()
        ],
        prefill_tokens_per_s=len(prompt) / prefill,
    )


def _expert_share(backend: Backend, tree: Tree) -> float | None:
    if not backend.experts:
        return None
    backend.verify(tree)
    return backend.experts_read() / backend.experts


def _time_steps(backend: Backend, trees: dict[int, Tree]) -> dict[int, float]:
    warm = time.perf_counter() + _WARM_UP_S
    while time.perf_counter() < warm:
        backend.verify(trees[1])
    times: dict[int, list[float]] = {rows: [] for rows in ROWS}
    end = time.perf_counter() + _BUDGET_S
    # The sizes take turns, so that a change of clocks or load reaches all alike.
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > end:
            break
        for rows, tree in trees.items():
            times[rows].append(time_step(backend, tree))
    return {rows: statistics.median(some) for rows, some in times.items()}


def _time_prefill(backend: Backend, prompt: list[int]) -> float:
    backend.rewind(0)
    start = time.perf_counter()
    backend.append(prompt)
    return time.perf_counter() - start
