"""Runs a graph by its operators' NumPy definitions. Every backend is compared with this."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Head
from edgespec.bundle.ops.forward import Ancestry, Caches, ForwardPass, Product, Router, product
from edgespec.bundle.ops.sparse_experts import route
from edgespec.bundle.tensors import Floats, WeightFile
from edgespec.tree import NO_STATES, StateRows


def run_graph(
    graph: Graph,
    weights: WeightFile,
    tokens: Sequence[int],
    parents: Sequence[int] | None = None,
    multiply: Product = product,
    router: Router = route,
    *,
    states: Floats | None = None,
    state_rows: StateRows = NO_STATES,
    caches: Caches | None = None,
) -> Floats:
    """The logits of every row. There is no cache: a context is the chain above a tree."""
    values = run_operators(
        *(graph, weights, tokens, parents, multiply, router),
        states=states,
        state_rows=state_rows,
        caches=caches,
    )
    return next(value for name, value in values if name is None)


def run_operators(
    graph: Graph,
    weights: WeightFile,
    tokens: Sequence[int],
    parents: Sequence[int] | None = None,
    multiply: Product = product,
    router: Router = route,
    *,
    states: Floats | None = None,
    state_rows: StateRows = NO_STATES,
    caches: Caches | None = None,
) -> Iterator[tuple[str | None, Floats]]:
    """Each operator's output, with its name. The logits have none.

    `caches` gets each layer's keys and values, or holds those that `past_only` attention reads.
    """
    caches = [] if caches is None else caches
    ancestry = Ancestry.of(range(-1, len(tokens) - 1) if parents is None else parents)
    states = np.empty((0, 0), np.float32) if states is None else states
    forward = ForwardPass(
        weights, tokens, ancestry, graph.cache_bits, multiply, router, states, state_rows, caches
    )
    last_reader = {name: op for op in graph.operators for name in op.reads}
    values: dict[str, Floats] = {}
    for op in graph.operators:
        y = op.compute(values, forward)
        values = {name: x for name, x in values.items() if last_reader.get(name, op) is not op}
        values[op.output] = y
        yield None if isinstance(op, Head) else op.output, y
