"""The head's predictions, in full and from a coarse pass."""

import numpy as np
import pytest

from edgespec.bundle.tensors import Matrix
from edgespec.sampling import GREEDY, Rule, Sampling
from edgespec.tree import TOP_K, Tree
from tests.support.graphs import RandomModel, all_logits, random_tokens

pytestmark = pytest.mark.kernels


def softmax(logits):
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return shares / shares.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("vocab_size", "rows", "first"), [(9, 300, 70), (1500, 90, 0), (4500, 3, 0)]
)
def test_predictions_are_the_softmax_top_k(cuda, vocab_size, rows, first, tmp_path):
    backend = cuda(RandomModel(tmp_path, 8, vocab_size=vocab_size).finish())
    tokens = random_tokens(np.random.default_rng(0), rows, vocab_size)
    predictions = backend.prefill(tokens, first)
    last_rows = np.stack([backend.logits(row) for row in range(rows)[-16:]])
    # Without attention, a row's logits depend on its token alone.
    trees = [Tree.chain(tokens[start : start + 64]) for start in range(first, rows, 64)]
    logits = np.vstack([all_logits(backend, tree) for tree in trees])
    assert last_rows.tobytes() == logits[-16:].tobytes()
    best = np.argsort(-logits, axis=1, kind="stable")[:, :TOP_K]
    assert predictions.ids.tolist() == best.tolist()
    expected = np.take_along_axis(softmax(logits), best, axis=1)
    np.testing.assert_allclose(predictions.probabilities, expected, rtol=1e-5)
    as_trees = np.vstack([backend.verify(tree).probabilities for tree in trees])
    assert predictions.probabilities.tobytes() == as_trees.tobytes()


@pytest.mark.parametrize("bits", [8, 32])
def test_ties_go_to_the_lowest_id(cuda, bits, tmp_path):
    model = RandomModel(tmp_path, bits)
    zeros = model.tensor(np.zeros((700, 64), np.int8 if bits == 8 else np.float32))
    scales = [model.tensor(np.ones((700, 2), np.float16))] if bits == 8 else []
    backend, tree = cuda(model.finish(Matrix(bits, 32, 45, zeros, *scales))), Tree.chain([5])
    for rule in (None, GREEDY):
        assert backend.verify(tree, rule).ids[0].tolist() == list(range(TOP_K))
    chosen = set()
    for seed in range(20):
        backend.verify(tree, Rule(Sampling(1.0, top_k=3, seed=seed)))
        chosen.add(backend.chosen(0))
    assert chosen == {0, 1, 2}


def head_of_near_twins(model, vocab_size, outlier):
    """The low nibbles decide among them. Every 50th token has `outlier` times the others' scale."""
    shared = model.random.integers(-100, 100, 256)
    values = shared + model.random.integers(-12, 13, (vocab_size, 256))
    scales = np.full((vocab_size, 8), 2e-3)
    values[::50], scales[::50] = np.round(values[::50] / outlier), scales[::50] * outlier
    return Matrix(8, 32, 256, model.tensor(np.int8(values)), model.tensor(np.float16(scales)))


@pytest.mark.parametrize("outlier", [1, 8])
def test_a_coarse_pass_finds_the_best_token_of_a_full_one(cuda, outlier, tmp_path):
    model = RandomModel(tmp_path, 8, hidden=256, vocab_size=1500)
    head = head_of_near_twins(model, 1500, outlier)
    backend, tree = cuda(model.finish(head)), Tree.chain(list(range(16)))
    logits, predictions = all_logits(backend, tree), backend.verify(tree, GREEDY)
    assert predictions.ids[:, 0].tolist() == logits.argmax(axis=1).tolist()

    with model.writer.path.open("r+b") as file:
        file.seek(head.values.offset)
        file.write(model.weights.read(head.values) // 16 * 16 + 7)
    coarse_ranks = np.argsort(-model.reference([], tree), axis=1) == predictions.ids[:, :1]
    assert coarse_ranks.argmax(axis=1).max() > 64, "the high nibbles alone would have been enough"


def test_a_coarse_pass_predicts_nearly_as_a_full_one_and_ignores_other_rows(cuda, tmp_path):
    model = RandomModel(tmp_path, 8, hidden=300, vocab_size=2500)
    backend, tree = cuda(model.finish(model.matrix(2500, 300, 0.2))), Tree.chain(list(range(33)))
    shares, predictions = softmax(all_logits(backend, tree)), backend.verify(tree, GREEDY)
    expected = np.take_along_axis(shares, predictions.ids, axis=1)
    assert predictions.ids[:, 0].tolist() == shares.argmax(axis=1).tolist()
    # Their logits are exact, and the total is the tail's as well.
    ratios = predictions.probabilities / expected
    np.testing.assert_allclose(ratios, ratios[:, :1].repeat(TOP_K, axis=1), rtol=1e-5)
    np.testing.assert_allclose(ratios, 1, rtol=0.05)
    for rows in (1, 9):
        alone = backend.verify(tree.first(rows), GREEDY)
        assert alone.probabilities.tobytes() == predictions.probabilities[:rows].tobytes()


def test_coarse_logits_are_never_given_out(cuda, tmp_path):
    backend, tree = cuda(RandomModel(tmp_path, 8).finish()), Tree.chain([1])
    expected = all_logits(backend, tree)[0]
    backend.verify(tree, GREEDY)
    with pytest.raises(ValueError, match="no logits"):
        backend.logits(0)
    backend.verify(tree, Rule(Sampling(), reads_logits=True))
    assert backend.logits(0).tobytes() == expected.tobytes()
