"""A backend's logits against the NumPy definitions. The self-test and the tests share this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgespec.backends.base import Backend
from edgespec.bundle.ops.forward import Product, product
from edgespec.selftest.random_model import RandomModel, all_logits, random_tree, relative_error
from edgespec.tree import MAX_TREE_ROWS, Tree

_LAST_ROWS = 8


@dataclass(frozen=True)
class Comparison:
    #: Of the worst row, by the rows of the step.
    errors: dict[int, float]
    #: The sizes of the trees whose rows differ in any bit from the same rows of the largest.
    uneven: list[int]

    @property
    def worst(self) -> float:
        """NaN if any error is."""
        return float(np.max(list(self.errors.values())))


def compare_blocks(
    backend: Backend, model: RandomModel, rows: Sequence[int], context_length: int
) -> Comparison:
    """For bidirectional attention whose keys and values come from no other attention.

    Every row depends on the length of its block, so none can be uneven.
    """
    random = np.random.default_rng(0)
    context = random.integers(model.vocab_size, size=context_length).tolist()
    backend.append(context)
    errors = {}
    for n in (n for n in rows if n <= MAX_TREE_ROWS):
        block = Tree.chain(random.integers(model.vocab_size, size=n).tolist())
        errors[n] = relative_error(all_logits(backend, block), model.reference(context, block))
    return Comparison(errors, [])


def compare(
    backend: Backend,
    model: RandomModel,
    rows: Sequence[int],
    context_length: int = 0,
    multiply: Product = product,
) -> Comparison:
    """Appends a random context. More rows than a tree has are a chunk of a prompt."""
    random = np.random.default_rng(0)
    context = random.integers(model.vocab_size, size=context_length).tolist()
    sizes, chunks = [n for n in rows if n <= MAX_TREE_ROWS], [n for n in rows if n > MAX_TREE_ROWS]
    tree = random_tree(random, max(sizes, default=1), model.vocab_size)
    chain = random.integers(model.vocab_size, size=max(chunks, default=0)).tolist()
    # As one forest, so that the reference expands the weights once.
    chain_parents = [-1, *range(len(tree), len(tree) + len(chain) - 1)][: len(chain)]
    forest = Tree(tree.tokens + chain, tree.parents + chain_parents)
    expected = model.reference(context, forest, multiply)

    backend.append(context)
    # The first rows of a tree are a tree too.
    results = {n: all_logits(backend, tree.first(n)) for n in sizes}
    errors = {n: relative_error(logits, expected[:n]) for n, logits in results.items()}
    for n in chunks:
        backend.prefill(chain[:n], n - _LAST_ROWS)
        last = np.stack([backend.logits(row) for row in range(n - _LAST_ROWS, n)])
        errors[n] = relative_error(last, expected[len(tree) :][n - _LAST_ROWS : n])
    uneven = [n for n in sizes if results[n].tobytes() != results[len(tree)][:n].tobytes()]
    return Comparison(errors, uneven)
