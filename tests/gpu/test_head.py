"""The head's predictions, in full and from a coarse pass."""

import numpy as np
import pytest

from edgespec.bundle.tensors import Matrix
from edgespec.sampling import GREEDY, Rule, Sampling
from edgespec.tree import TOP_K, Tree
from tests.support.graphs import RandomModel, all_logits, head_of_near_twins, random_tokens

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


def coarse_logits(model, tree):
    """With every low nibble at 7.5. Spoils the model's file."""
    values, logits = model.graph.operators[-1].weight.values, []
    for low in (7, 8):
        with model.writer.path.open("r+b") as file:
            file.seek(values.offset)
            file.write(model.weights.read(values) // 16 * 16 + low)
        logits.append(model.reference([], tree))
    return np.mean(logits, axis=0)


@pytest.mark.parametrize("outlier", [1, 8])
def test_a_coarse_pass_finds_the_best_token_of_a_full_one(cuda, outlier, tmp_path):
    model = RandomModel(tmp_path, 8, hidden=256, vocab_size=1500)
    head = head_of_near_twins(model, outlier)
    backend, tree = cuda(model.finish(head)), Tree.chain(list(range(16)))
    logits, predictions = all_logits(backend, tree), backend.verify(tree, GREEDY)
    assert predictions.ids[:, 0].tolist() == logits.argmax(axis=1).tolist()

    coarse_ranks = np.argsort(-coarse_logits(model, tree), axis=1) == predictions.ids[:, :1]
    assert coarse_ranks.argmax(axis=1).max() > 64, "the high nibbles alone would have been enough"


def test_a_coarse_pass_predicts_nearly_as_a_full_one_and_ignores_other_rows(cuda, tmp_path):
    model = RandomModel(tmp_path, 8, hidden=300, vocab_size=2500)
    backend, tree = cuda(model.finish(model.matrix(2500, 300, 0.2))), Tree.chain(list(range(33)))
    logits, predictions = all_logits(backend, tree), backend.verify(tree, GREEDY)
    shares = softmax(logits)
    expected = np.take_along_axis(shares, predictions.ids, axis=1)
    assert predictions.ids[:, 0].tolist() == shares.argmax(axis=1).tolist()
    # Their logits are exact, and the total is the tail's as well.
    ratios = predictions.probabilities / expected
    np.testing.assert_allclose(ratios, ratios[:, :1].repeat(TOP_K, axis=1), rtol=1e-5)
    errors = shares * np.expm1(coarse_logits(model, tree) - logits)
    np.put_along_axis(errors, predictions.ids, 0, axis=1)
    # The total errs by the sum of these, over the tokens that were not computed again.
    least, most = np.minimum(errors, 0).sum(axis=1), np.maximum(errors, 0).sum(axis=1)
    assert np.all((1 + least < 1 / ratios[:, 0]) & (1 / ratios[:, 0] < 1 + most))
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
