"""Taps and draft heads' programs against the NumPy definitions. Each gives its worst error."""

import numpy as np

from edgespec.backends.base import KV_BLOCK_TOKENS, Backend
from edgespec.bundle.graph import Graph, Taps
from edgespec.bundle.ops.forward import Caches
from edgespec.bundle.reference import run_graph
from edgespec.bundle.tensors import Floats
from edgespec.selftest.random_model import RandomModel, all_logits, random_tree, relative_error
from edgespec.tree import STATE_ROWS, StateRows, Tree

# The tree crosses the end of a KV block, and has padding rows on a GPU.
_CONTEXT, _TREE_ROWS = KV_BLOCK_TOKENS - 2, 11
_DESTINATION = 600
_SIDE_PATH = [0, 2, 4]


def compare_taps(target: Backend, model: RandomModel, taps: Taps) -> float:
    return _compare_steps(target, model, model.graph.with_taps(taps))


def compare_program(program: Backend, model: RandomModel) -> float:
    """For one with a cache of its own."""
    return _compare_steps(program, model, model.graph)


def compare_borrower(program: Backend, target: Backend, model: RandomModel) -> float:
    """For one whose caches are all the target's, just after that has kept a side path."""
    random = np.random.default_rng(0)
    context = random.integers(model.vocab_size, size=_CONTEXT).tolist()
    target.rewind(0)
    target.append(context)
    earlier = Tree(random.choice(model.vocab_size, 5, replace=False).tolist(), [-1, 0, 0, 1, 2])
    target.verify(earlier)
    target.keep(_SIDE_PATH)
    context += [earlier.tokens[row] for row in _SIDE_PATH]
    tree = random_tree(random, _TREE_ROWS, model.vocab_size)
    return relative_error(all_logits(program, tree), model.reference(context, tree))


def compare_reader(program: Backend, target: Backend, model: RandomModel, of: RandomModel) -> float:
    """For one whose attention is `past_only`: with an empty cache, and after a side path."""
    random = np.random.default_rng(0)
    context = random.integers(model.vocab_size, size=_CONTEXT + len(_SIDE_PATH)).tolist()
    tree, errors = random_tree(random, _TREE_ROWS, model.vocab_size), []
    caches: Caches = []

    def error() -> float:
        expected = run_graph(model.graph, model.weights, tree.tokens, tree.parents, caches=caches)
        return relative_error(all_logits(program, tree), expected)

    target.rewind(0)
    errors.append(error())
    target.append(context[:_CONTEXT])
    first, second, third = context[_CONTEXT:]
    target.verify(Tree([first, 0, second, 0, third], [-1, 0, 0, 1, 2]))
    target.keep(_SIDE_PATH)
    run_graph(of.graph, of.weights, context, caches=caches)
    return float(np.max([*errors, error()]))


def _compare_steps(backend: Backend, model: RandomModel, graph: Graph) -> float:
    """The logits of a tree after a prompt, and the states that it writes over those that it reads.

    The error is infinite if any other row of the states changes.
    """
    random = np.random.default_rng(0)
    before = random.standard_normal(backend.read_states(0, STATE_ROWS).shape, np.float32)
    context = random.integers(model.vocab_size, size=_CONTEXT).tolist()
    tree = random_tree(random, _TREE_ROWS, model.vocab_size)
    written = slice(_DESTINATION, _DESTINATION + len(tree))
    prompt_sources = random.integers(STATE_ROWS, size=_CONTEXT).tolist()
    sources = [*range(_DESTINATION + len(tree) - 1, _DESTINATION + 1, -1), -1, STATE_ROWS - 1]

    backend.rewind(0)
    backend.write_states(0, before)
    backend.prefill(context, _CONTEXT, states=StateRows(prompt_sources))
    backend.keep(range(_CONTEXT))
    backend.verify(tree, states=StateRows(sources, _DESTINATION))
    logits = np.stack([backend.logits(row) for row in range(len(tree))])
    after = backend.read_states(0, STATE_ROWS)

    states: Floats = before.copy()
    expected = run_graph(
        graph,
        model.weights,
        context + tree.tokens,
        [*range(-1, _CONTEXT - 1), *(_CONTEXT + parent for parent in tree.parents)],
        states=states,
        state_rows=StateRows(prompt_sources + sources, _DESTINATION - _CONTEXT),
    )
    if not np.array_equal(np.delete(after, written, 0), np.delete(before, written, 0)):
        return np.inf
    errors = (
        relative_error(logits, expected[_CONTEXT:]),
        relative_error(after[written], states[written]),
    )
    return float(np.max(errors))
