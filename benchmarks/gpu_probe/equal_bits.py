"""The guarantee on a whole model: a row's bits depend on nothing but its ancestors."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.sizes import Sizes
from benchmarks.gpu_probe.steps import random_tokens, without_overlap
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.selftest.random_model import random_tree
from edgespec.tree import MAX_TREE_ROWS, Predictions, Tree

PREFIX = "Equal bits"
# So that steps cross the boundary of a KV block.
_BEFORE_BOUNDARY = 5
_REPLAYED_ROWS = 16


def check_equal_bits(session: Session, lab: Lab) -> None:
    with lab.opened(lab.sizes.main) as backend:
        check_model(session, backend, lab.sizes, PREFIX)


def check_model(session: Session, backend: GpuBackend, sizes: Sizes, prefix: str) -> None:
    """The cache must be empty."""
    backend.append(random_tokens(backend, sizes.contexts[-1] - _BEFORE_BOUNDARY))
    back, default = backend.bookmark(sizes.contexts[-1] - _BEFORE_BOUNDARY), backend.tuning
    chain = random_tokens(backend, max(sizes.equal_rows), seed=1)
    tree_sizes = [rows for rows in sizes.equal_rows if rows <= MAX_TREE_ROWS]
    tree = random_tree(np.random.default_rng(0), max(tree_sizes), backend.vocab_size)

    # Plain decoding is the standard.
    backend.retune(without_overlap(default))
    of_chain = _decode(backend, chain, back)
    of_tree = {
        rows: _decode(backend, [tree.tokens[row] for row in tree.path_to(rows - 1)], back)[-1]
        for rows in tree_sizes
    }
    for overlap, tuning in {"on": default, "off": backend.tuning}.items():
        backend.retune(tuning)
        wrong = [
            rows
            for rows in sizes.equal_rows
            if _last_row(backend, backend.prefill(chain[:rows], 0)) != of_chain[rows - 1]
        ]
        session.check(f"{prefix}: chains of 1 to {len(chain)}, overlap {overlap}", _at(wrong))
        wrong = [
            rows
            for rows in tree_sizes
            if _last_row(backend, backend.verify(tree.first(rows))) != of_tree[rows]
        ]
        session.check(f"{prefix}: trees of 1 to {len(tree)}, overlap {overlap}", _at(wrong))
    backend.retune(default)
    problem = _replay(backend, tree.first(_REPLAYED_ROWS), sizes.replays)
    session.check(f"{prefix}: {sizes.replays} replays", problem)

    path = tree.path_to(len(tree) - 1)
    expected = _decode(backend, [*(tree.tokens[row] for row in path), chain[0]], back)[-1:]
    backend.verify(tree)
    backend.keep(path)
    is_equal = _decode(backend, chain[:1], back) == expected
    session.check(f"{prefix}: a kept path", None if is_equal else "the next row differs")


def _decode(backend: GpuBackend, tokens: Sequence[int], back: Callable[[], object]) -> list[bytes]:
    digests = []
    for token in tokens:
        digests.append(_last_row(backend, backend.verify(Tree.chain([token]))))
        backend.keep([0])
    back()
    return digests


def _last_row(backend: GpuBackend, predictions: Predictions) -> bytes:
    """It has attended to its ancestors in every layer, so it shows a change in those too."""
    row = len(predictions.ids) - 1
    # Or NaN would pass for equal.
    backend.check_finite(row)
    parts = backend.logits(row), predictions.ids[row], predictions.probabilities[row]
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()


def _replay(backend: GpuBackend, tree: Tree, replays: int) -> str | None:
    """Two trees alternate, so that reading a value too early does not find the same one."""
    trees = tree, Tree(tree.tokens[::-1], tree.parents)
    outcomes = set()
    for turn in range(replays):
        predictions = backend.verify(trees[turn % 2])
        outcomes.add((_last_row(backend, predictions), predictions.probabilities.tobytes()))
    return None if len(outcomes) == 2 else f"two trees gave {len(outcomes)} different results"


def _at(wrong: list[int]) -> str | None:
    others = f", and at {len(wrong) - 1} larger sizes" * (len(wrong) > 1)
    return f"they differ from plain decoding at {wrong[0]} rows{others}" if wrong else None
