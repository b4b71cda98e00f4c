"""The check that a build must pass before it enters the cache, and a service before it is ready."""

import itertools

import numpy as np

from edgespec.backends.base import KV_BLOCK_TOKENS, Backend
from edgespec.backends.builder import Builder
from edgespec.bundle.graph import Graph
from edgespec.bundle.known_answer import known_answer_error
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.reference import run_graph
from edgespec.bundle.tensors import WeightFile
from edgespec.errors import BackendError, OptionError
from edgespec.sampling import Rule, Sampling
from edgespec.tree import StateRows, Tree

# The tree starts just before a KV block ends, and its kept path is never in the cache's own order.
_CONTEXT = KV_BLOCK_TOKENS - 2
_PARENTS = [-1, 0, 0, 1, 2, 2, 4, 5, 7]
_SIDE_PATH = [0, 2, 5, 7, 8]
_SAMPLINGS = (Sampling(), Sampling(2.0, seed=1), Sampling(2.0, top_k=40, top_p=0.9, seed=2))

# A wrong head costs only speed, so this limit is for nonsense, which gives 1.
_PROGRAM_TOLERANCE = 0.4

CHECK_CONTEXT = _CONTEXT + len(_SIDE_PATH) + 1


def check_build(backend: Backend, builder: Builder, manifest: Manifest) -> None:
    """Leaves the cache empty."""
    if backend.context < CHECK_CONTEXT:
        raise OptionError(
            f"Checking a build needs a context of {CHECK_CONTEXT} tokens; raise --context."
        )
    known = manifest.known_answer
    tolerance = builder.tolerance(manifest.weights).at(
        known.rounding_error, known.routing_error or 0
    )
    backend.rewind(0)
    rows = range(len(known.prompt) - len(known.ids), len(known.prompt))
    backend.prefill(known.prompt, rows.start)
    error = known_answer_error(known, np.stack([backend.logits(row) for row in rows]))
    if not error <= tolerance:
        raise _refusal(
            backend,
            f"does not reproduce the reference logits stored in the bundle "
            f"(error {error:.2g}, limit {tolerance:g})",
        )
    if not _tree_equals_plain(backend, known.prompt, tolerance):
        raise _refusal(backend, "computes other logits for a tree than for plain decoding")
    backend.rewind(0)
    if not chooses_as_the_host(backend, known.prompt[0]):
        raise _refusal(backend, "chooses other tokens than its logits give")


def check_program(program: Backend, graph: Graph, weights: WeightFile) -> None:
    """A draft head's logits against NumPy's, on random states. It leaves those rows zero."""
    if not graph.vocab_size:
        return
    tree = Tree.chain([1, 2, 3, 4][: program.context])
    shape = program.read_states(0, len(tree)).shape
    states = np.random.default_rng(0).standard_normal(shape, np.float32)
    rows = StateRows(range(len(tree)))
    program.write_states(0, states)
    program.verify(tree, states=rows)
    logits = np.stack([program.logits(row) for row in rows.sources])
    program.write_states(0, np.zeros_like(states))
    expected = run_graph(graph, weights, tree.tokens, states=states, state_rows=rows)
    if not (logits - expected).std() <= _PROGRAM_TOLERANCE * expected.std():
        raise _refusal(program, "of the draft head does not compute what NumPy does")


def chooses_as_the_host(backend: Backend, token: int) -> bool:
    """A GPU has a sampler of its own, and a coarse head for greedy steps."""
    if not backend.on_gpu:
        return True
    tree, unpenalised = Tree.chain([token]), np.empty(0, np.int32)
    for sampling in _SAMPLINGS:
        backend.verify(tree, Rule(sampling))
        chosen = backend.chosen(0)
        if not sampling.temperature:
            backend.verify(tree)
        if chosen not in (None, backend.choose(0, sampling, 0, unpenalised)):
            return False
    return True


def _tree_equals_plain(backend: Backend, prompt: list[int], tolerance: float) -> bool:
    text = itertools.cycle(prompt)
    backend.append(list(itertools.islice(text, _CONTEXT)))
    tree = Tree(list(itertools.islice(text, len(_PARENTS))), _PARENTS)
    following, go_back = next(text), backend.bookmark(_CONTEXT)

    backend.verify(tree)
    speculative = [backend.logits(row) for row in _SIDE_PATH]
    backend.keep(_SIDE_PATH)
    backend.verify(Tree.chain([following]))
    speculative.append(backend.logits(0))

    go_back()
    plain = []
    for token in [*(tree.tokens[row] for row in _SIDE_PATH), following]:
        backend.verify(Tree.chain([token]))
        plain.append(backend.logits(0))
        backend.keep([0])
    if backend.exact:
        return np.array_equal(speculative, plain)
    return bool(np.subtract(speculative, plain).std() <= tolerance * np.std(plain))


def _refusal(backend: Backend, problem: str) -> BackendError:
    return BackendError(
        f"The {backend.name} build ({backend.isa}) {problem}, so it is not used; "
        "export the model again, and report a bug if that does not help."
    )
