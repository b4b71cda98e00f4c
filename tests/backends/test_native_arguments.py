"""A wrong argument is an error, never a crash."""

import contextlib

import numpy as np
import pytest

from edgespec import BackendError
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.tree import Tree
from tests.support import targets
from tests.support.graphs import VOCAB_SIZE, RandomModel, all_logits


@pytest.fixture
def model(tmp_path):
    return RandomModel(tmp_path, 8).add_attention(qk_norm=True).add_mlp().finish()


@pytest.mark.parametrize(
    ("tree", "reason"),
    [
        (Tree([], []), "1 to 64 rows"),
        (Tree.chain([0] * 65), "1 to 64 rows"),
        (Tree.chain([VOCAB_SIZE]), "outside the vocabulary"),
        (Tree.chain([-1]), "outside the vocabulary"),
        (Tree.chain([2**32 + 1]), "32 bits"),
        (Tree([0, 0], [-1]), "one parent"),
        (Tree([0, 0], [-1, 1]), "parents come before"),
        (Tree([0, 0], [-1, -1]), "one root"),
        (Tree.chain([0] * 11), "beyond the context"),
    ],
)
def test_impossible_trees(model, tree, reason):
    with pytest.raises(ValueError, match=reason):
        model.backend("portable", context=10).verify(tree)


def test_a_wide_tree_fits_at_the_end_of_the_context(model):
    backend = model.backend("portable", context=128)
    backend.append([1] * 126)
    wide = all_logits(backend, Tree([2] * 64, [-1] + [0] * 63))
    assert wide[63].tobytes() == all_logits(backend, Tree.chain([2, 2]))[1].tobytes()


def test_impossible_paths_lengths_and_rows(model):
    backend = model.backend("portable")
    backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
    for path in ([1], [0, 1, 2], [0, 3], [0, -1]):
        with pytest.raises(ValueError, match="not one of the last step"):
            backend.keep(path)
    with pytest.raises(ValueError, match="no logits"):
        backend.logits(3)
    with pytest.raises(ValueError, match="greater length"):
        backend.rewind(1)
    backend.close()
    with pytest.raises(BackendError, match="closed"):
        backend.verify(Tree.chain([1]))


def test_mutated_plans_are_refused_or_harmless(model):
    plan, weights = model.packed()
    random, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        words = np.frombuffer(plan, np.int32).copy()
        value = random.choice([-1, 0, 1, 2, 3, 16, 64, 1000, weights.size - 4, 2**31 - 1])
        words[random.integers(len(words))] = value
        refused += 1
        with contextlib.suppress(ValueError):
            options = {"cache_bits": 16, "isa": "portable", "threads": 1, "context": 8}
            CpuBackend(words.tobytes(), weights, **options).verify(Tree([0, 1, 2], [-1, 0, 0]))
            refused -= 1
    assert 300 < refused < 1400


def test_the_library_compiles_without_warnings():
    assert targets.build("native", "serve_model").exists()
