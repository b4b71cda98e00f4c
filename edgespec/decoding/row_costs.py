"""What a step of n rows costs on this device, relative to a step of one."""

import time
from typing import TypeGuard

from edgespec.backends.base import Backend
from edgespec.files import read_cached_json, write_cached_json
from edgespec.tree import Tree

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)

_CONTEXT = 128
_ROUNDS = 5
# No drafter earns this back, so larger trees are not timed.
_HOPELESS_COST = 3.0


def row_costs(backend: Backend) -> dict[int, float]:
    """Measured once per build and thread count. Leaves the KV cache empty."""
    path = backend.measurements_path
    stored = read_cached_json(path) if path else None
    if _is_valid(stored):
        return dict(zip(SIZES, stored, strict=False))
    costs = measure_row_costs(backend)
    # Within a tiny context, the figures would not hold for later runs.
    if path and backend.context >= 2 * _CONTEXT:
        write_cached_json(path, list(costs.values()))
    return costs


def measure_row_costs(backend: Backend) -> dict[int, float]:
    backend.rewind(0)
    length = min(_CONTEXT, backend.context // 2)
    backend.append([0] * length)
    trees = {rows: bushy_tree(rows).cut_to(backend.context - length) for rows in SIZES}
    seconds: dict[int, float] = {}
    for rows, tree in trees.items():
        seconds[rows] = min(time_step(backend, tree) for _ in range(2))
        if seconds[rows] > _HOPELESS_COST * seconds[1]:
            break
    # Sizes take turns and the fastest time counts, so that a burst of other load spoils none.
    for _ in range(_ROUNDS - 2):
        for rows, best in seconds.items():
            seconds[rows] = min(best, time_step(backend, trees[rows]))
    backend.rewind(0)
    return {rows: duration / seconds[1] for rows, duration in seconds.items()}


def bushy_tree(rows: int) -> Tree:
    """Two children per row: about the shape of a draft."""
    return Tree([0] * rows, [(row - 1) // 2 for row in range(rows)])


def time_step(backend: Backend, tree: Tree) -> float:
    start = time.perf_counter()
    backend.verify(tree)
    return time.perf_counter() - start


def _is_valid(stored: object) -> TypeGuard[list[float]]:
    return (
        isinstance(stored, list)
        and len(stored) >= 2
        and all(isinstance(cost, float) and 0 < cost < 1e6 for cost in stored)
    )
