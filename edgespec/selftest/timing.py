"""What steps of 1 to 64 rows cost, beside the speed at which the device can only read."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from edgespec.backends.base import Backend
from edgespec.backends.builder import Builder
from edgespec.backends.cache import builds_folder
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Head, Linear, SparseExperts
from edgespec.bundle.tensors import WEIGHT_BITS, Matrix
from edgespec.decoding.row_costs import bushy_tree, time_step, warm_up
from edgespec.sampling import GREEDY
from edgespec.selftest.shapes import Shape
from edgespec.tree import MAX_CHUNK_ROWS, Tree

CONTEXT = 256
ROWS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)

Key = TypeVar("Key")

_BUDGET_S = 5.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 100


@dataclass(frozen=True)
class StepTime:
    rows: int
    milliseconds: float
    #: On a GPU, a greedy step reads only half of an int8 head.
    greedy_milliseconds: float
    #: Over the time of one row.
    cost: float
    expert_share: float | None


@dataclass(frozen=True)
class Timing:
    """Times are medians on the host's clock, so they include the launch and the wait."""

    context: int
    #: Whether the launches are those that `edgespec tune` chose for a model of these sizes.
    tuned: bool
    weight_bytes_per_step: int
    bandwidth_bytes_per_s: float | None
    #: A one-row step's weights per second, over the bandwidth.
    bandwidth_share: float | None
    steps: list[StepTime]
    prefill_tokens_per_s: float
    #: With the head on every row.
    drafter_prefill_tokens_per_s: float


def weight_bytes_per_step(graph: Graph, expert_share: float) -> int:
    def size(*matrices: Matrix) -> int:
        return sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors)

    sparse = [op for op in graph.operators if isinstance(op, SparseExperts)]
    dense = size(*(op.weight for op in graph.operators if isinstance(op, Linear | Head)))
    return dense + round(
        sum(size(op.router) + expert_share * size(op.up, op.down) for op in sparse)
    )


def measure(builder: Builder, shape: Shape, weights: str, folder: Path) -> Timing:
    model = shape.model(folder, WEIGHT_BITS[weights], builder.cache_bytes)
    builder = builder.tuned_for(model.graph, builds_folder())
    with contextlib.closing(model.open(builder, 2 * MAX_CHUNK_ROWS)) as backend, backend.steady():
        prompt = model.random.integers(model.vocab_size, size=MAX_CHUNK_ROWS).tolist()
        backend.append(prompt[:CONTEXT])
        trees = {rows: Tree(prompt[-rows:], bushy_tree(rows).parents) for rows in ROWS}
        warm_up(backend, trees[1])
        steps = {
            (rows, is_greedy): functools.partial(time_step, backend, tree, rule)
            for rows, tree in trees.items()
            for is_greedy, rule in [(False, None), (True, GREEDY)][: 1 + backend.on_gpu]
        }
        seconds = take_turns(steps, _BUDGET_S)
        shares = {rows: _expert_share(backend, tree) for rows, tree in trees.items()}
        bandwidth = backend.read_bandwidth()
        prefills = {
            head: functools.partial(time_prefill, backend, prompt, head) for head in (False, True)
        }
        prefill = take_turns(prefills, 0)
    step_bytes, one_row = weight_bytes_per_step(model.graph, shares[1] or 0), seconds[1, False]
    return Timing(
        context=CONTEXT,
        tuned=backend.is_tuned,
        weight_bytes_per_step=step_bytes,
        bandwidth_bytes_per_s=bandwidth,
        bandwidth_share=bandwidth and step_bytes / one_row / bandwidth,
        steps=[
            StepTime(
                rows,
                1e3 * seconds[rows, False],
                1e3 * seconds[rows, backend.on_gpu],
                seconds[rows, False] / one_row,
                shares[rows],
            )
            for rows in ROWS
        ],
        prefill_tokens_per_s=len(prompt) / prefill[False],
        drafter_prefill_tokens_per_s=len(prompt) / prefill[True],
    )


def _expert_share(backend: Backend, tree: Tree) -> float | None:
    if not backend.experts:
        return None
    backend.verify(tree)
    return backend.experts_read() / backend.experts


def take_turns(timers: Mapping[Key, Callable[[], float]], budget_s: float) -> dict[Key, float]:
    """Each one's median. Taking turns lets a change of clocks or load reach all alike."""
    times: dict[Key, list[float]] = {key: [] for key in timers}
    end = time.perf_counter() + budget_s
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > end:
            break
        for key, timer in timers.items():
            times[key].append(timer())
    return {key: statistics.median(some) for key, some in times.items()}


def time_prefill(backend: Backend, prompt: list[int], with_head: bool) -> float:
    """Drafters that learn from the prompt have the head predict after its rows."""
    backend.rewind(0)
    start = time.perf_counter()
    for first in range(0, len(prompt), backend.prefill_rows):
        chunk = prompt[first : first + backend.prefill_rows]
        backend.prefill(chunk, 0 if with_head else len(chunk))
        backend.keep(range(len(chunk)))
    return time.perf_counter() - start
