"""What a step of n rows costs on this device, relative to a step of one."""

import itertools
import time
from collections.abc import Sequence
from typing import TypeGuard

from edgespec.backends.base import Backend
from edgespec.sampling import Rule
from edgespec.storage.atomic import read_cached_json, write_cached_json
from edgespec.tree import Tree

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)

_CONTEXT = 128
_ROUNDS = 5
# Where experts are routed, the cost depends on the tokens, so it is taken at several places.
_ROUTED_PLACES, _ROUTED_ROUNDS = 4, 3
# No drafter earns this back, so larger trees are not timed.
_HOPELESS_COST = 3.0
# A Jetson's clocks take a while to rise.
_WARM_UP_S = 1.0


def row_costs(backend: Backend, text: Sequence[int]) -> dict[int, float]:
    """Measured within `text`, once per build and its settings. Leaves the KV cache empty."""
    path = backend.measurements_path
    stored = read_cached_json(path) if path else None
    if _is_valid(stored):
        return dict(zip(SIZES, stored, strict=False))
    with backend.steady():
        costs = measure_row_costs(backend, text)
    # Within a tiny context, the figures would not hold for later runs.
    if path and backend.context >= 2 * _CONTEXT:
        write_cached_json(path, list(costs.values()))
    return costs


def measure_row_costs(backend: Backend, text: Sequence[int]) -> dict[int, float]:
    places, rounds = (_ROUTED_PLACES, _ROUTED_ROUNDS) if backend.experts else (1, _ROUNDS)
    length = min(_CONTEXT, backend.context // 2)
    tokens = list(itertools.islice(itertools.cycle(text), length + 1))
    backend.rewind(0)
    first = max(length - places + 1, 1)
    backend.append(tokens[: first - 1])
    warm_up(backend, Tree.chain(tokens[:1]))
    totals: dict[int, float] = {}
    for place in range(first, length + 1):
        backend.append([tokens[place - 1]])
        seconds = _time_sizes(backend, tokens[place], backend.context - place, list(totals), rounds)
        totals = {rows: totals.get(rows, 0) + duration for rows, duration in seconds.items()}
    backend.rewind(0)
    return {rows: duration / totals[1] for rows, duration in totals.items()}


def warm_up(backend: Backend, tree: Tree) -> None:
    end = time.perf_counter() + _WARM_UP_S
    while backend.on_gpu and time.perf_counter() < end:
        backend.verify(tree)


def _time_sizes(
    backend: Backend, root: int, room: int, sizes: list[int], rounds: int
) -> dict[int, float]:
    """Without `sizes`, all up to the first hopeless one."""
    trees, seconds, tree = {}, {}, Tree.chain([root])
    for rows in sizes or SIZES:
        tree = grow_likely_tree(backend, tree, rows, room)
        trees[rows] = tree
        seconds[rows] = min(time_step(backend, tree) for _ in range(2))
        if not sizes and seconds[rows] > _HOPELESS_COST * seconds[1]:
            break
    # Sizes take turns and the fastest time counts, so that a burst of other load spoils none.
    for _ in range(rounds - 2):
        for rows, best in seconds.items():
            seconds[rows] = min(best, time_step(backend, trees[rows]))
    return seconds


def grow_likely_tree(backend: Backend, tree: Tree, rows: int, room: int) -> Tree:
    """A bushy tree of the model's own guesses, which choose experts as a draft's rows would."""
    parents = bushy_tree(rows).cut_to(room).parents
    while len(tree) < len(parents):
        guesses = backend.verify(tree).ids
        reachable = [row for row in range(len(tree), len(parents)) if parents[row] < len(tree)]
        tokens = tree.tokens + [int(guesses[parents[row], (row - 1) % 2]) for row in reachable]
        tree = Tree(tokens, parents[: len(tokens)])
    return tree


def bushy_tree(rows: int) -> Tree:
    """Two children per row: about the shape of a draft."""
    return Tree([0] * rows, [(row - 1) // 2 for row in range(rows)])


def time_step(backend: Backend, tree: Tree, rule: Rule | None = None) -> float:
    start = time.perf_counter()
    backend.verify(tree, rule)
    return time.perf_counter() - start


def _is_valid(stored: object) -> TypeGuard[list[float]]:
    return (
        isinstance(stored, list)
        and len(stored) >= 2
        and all(isinstance(cost, float) and 0 < cost < 1e6 for cost in stored)
    )
