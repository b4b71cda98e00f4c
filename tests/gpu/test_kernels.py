"""The CUDA kernels against the NumPy definitions, on sizes that fill no tile, chunk or block."""

import numpy as np
import pytest

from edgespec.backends.cuda import tuning
from edgespec.bundle import reference
from edgespec.bundle.tensors import Matrix
from edgespec.native import binding
from edgespec.sampling import Sampling
from edgespec.tree import TOP_K, Tree
from tests.support.graphs import (
    FORMATS,
    VOCAB_SIZE,
    RandomModel,
    all_logits,
    random_tokens,
    random_tree,
    relative_error,
)

pytestmark = pytest.mark.kernels

# Rounding to fp16 is off by up to 2^-11, and a path has about six such steps. Three tf32 products
# are off by about 2^-20.
TOLERANCES = {4: 3e-3, 8: 3e-3, 16: 3e-3, 32: 2e-5}


def assert_matches_reference(model, backend, context_length=0, rows=(1, 2, 7, 8, 9, 33, 64)):
    random = np.random.default_rng(1)
    context = random_tokens(random, context_length)
    backend.append(context)
    for count in rows:
        tree = random_tree(random, count)
        error = relative_error(all_logits(backend, tree), model.reference(context, tree))
        assert error < TOLERANCES[model.bits], f"{count} rows"


@pytest.mark.parametrize(("bits", "group_size"), FORMATS)
def test_embed_linear_and_head(cuda, bits, group_size, tmp_path):
    model = RandomModel(tmp_path, bits, group_size).add_mlp().finish()
    assert_matches_reference(model, cuda(model), rows=(1, 2, 7, 8, 9, 17, 33, 64))


def test_two_group_sizes_in_one_model(cuda, tmp_path):
    model = RandomModel(tmp_path, 4, 64, hidden=2048).add_mlp(40).finish()
    assert [op.weight.group_size for op in model.graph.operators[1:3]] == [128, 64]
    assert_matches_reference(model, cuda(model), rows=(1, 9))


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize("splits", [1, 2, 9])
def test_long_rows_in_any_number_of_splits(cuda, bits, splits, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "count_splits", lambda layout, _: min(splits, layout.chunks))
    model = RandomModel(tmp_path, bits, 64, hidden=1416).add_mlp(20)
    model.finish(head=model.table)
    assert_matches_reference(model, cuda(model), rows=(1, 7, 16, 33))


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "qk_norm", "context"),
    [
        (1, 1, 2, False, 0),
        (6, 2, 20, True, 100),
        (7, 1, 64, False, 127),
        (3, 3, 128, True, 270),
        (2, 1, 150, False, 129),
        (2, 1, 256, True, 90),
    ],
)
def test_tree_attention(cuda, bits, heads, kv_heads, head_dim, qk_norm, context, tmp_path):
    model = RandomModel(tmp_path, bits).add_attention(heads, kv_heads, head_dim, qk_norm).finish()
    assert_matches_reference(model, cuda(model), context, rows=(1, 7, 64))


def test_a_context_of_more_splits_than_blocks(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "attention_blocks", lambda *_: 3)
    model = RandomModel(tmp_path, 16).add_attention(2, 1).finish()
    assert_matches_reference(model, cuda(model, 1400), 1300, rows=(1, 9))


@pytest.mark.parametrize("spread", [12_000, 1e-7])
def test_values_outside_the_fp16_range(cuda, spread, tmp_path):
    model = RandomModel(tmp_path, 32, hidden=64)
    model.operators[0] = type(model.operators[0])("x0", model.matrix(VOCAB_SIZE, 64, spread * 30))
    model.bits = 16
    model.add_linear(64, expands=False, residual="x0").finish()
    assert_matches_reference(model, cuda(model), rows=(3, 33))


def test_keys_and_values_beyond_the_fp16_range(cuda, tmp_path):
    model = RandomModel(tmp_path, 16).add_attention(qk_norm=True, spread=12_000).finish()
    rows = reference.embed(model.operators[0], model.weights, range(VOCAB_SIZE))
    assert np.abs(reference.linear(model.operators[1], model.weights, rows, None)).max() > 2e5
    assert_matches_reference(model, cuda(model), 20, rows=[9])


@pytest.mark.parametrize(("vocab_size", "rows", "first"), [(9, 200, 70), (4500, 3, 0)])
def test_predictions_are_the_softmax_top_k(cuda, vocab_size, rows, first, tmp_path):
    backend = cuda(RandomModel(tmp_path, 8, vocab_size=vocab_size).finish())
    tokens = random_tokens(np.random.default_rng(0), rows, vocab_size)
    predictions = backend.prefill(tokens, first)
    assert predictions.ids.shape == (rows - first, TOP_K)
    of_last_rows = {row: backend.logits(row) for row in range(max(first, rows - 64), rows)}
    for row in range(first, rows):
        logits = all_logits(backend, Tree.chain([tokens[row]]))[0]
        np.testing.assert_array_equal(of_last_rows.get(row, logits), logits)
        best = np.argsort(-logits, kind="stable")[:TOP_K]
        assert predictions.ids[row - first].tolist() == best.tolist()
        expected = np.exp(logits[best], dtype=np.float64) / np.exp(logits, dtype=np.float64).sum()
        np.testing.assert_allclose(predictions.probabilities[row - first], expected, rtol=1e-5)


def test_ties_go_to_the_lowest_id(cuda, tmp_path):
    model = RandomModel(tmp_path, 32)
    head = Matrix(32, 32, 45, model.tensor(np.zeros((5000, 64), np.float32)))
    backend = cuda(model.finish(head))
    assert backend.verify(Tree.chain([5])).ids[0].tolist() == list(range(TOP_K))
    none = np.empty(0, np.int32)
    chosen = {backend.choose(0, Sampling(1.0, top_k=3, seed=s), 0, none) for s in range(20)}
    assert chosen == {0, 1, 2}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "repetition_penalty": 3.0},
        {"temperature": 1.0},
        {"temperature": 1e-300},
        {"temperature": 2.0, "top_k": 1},
        {"temperature": 2.0, "top_k": 5, "repetition_penalty": 1.3},
        {"temperature": 9.0, "top_k": 1500},
        {"temperature": 0.7, "top_p": 0.5},
        {"temperature": 1.0, "top_p": 1e-9},
        {"temperature": 2.0, "min_p": 0.4},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.6, "min_p": 0.05, "repetition_penalty": 0.8},
    ],
    ids=str,
)
def test_the_gpu_samples_the_tokens_that_the_cpu_does(cuda, options, tmp_path):
    backend = cuda(RandomModel(tmp_path, 8, vocab_size=2500).finish())
    best = backend.verify(Tree([3, 4], [-1, 0])).ids[1]
    logits = backend.logits(1)
    penalised = np.int32([*best[:3], logits.argmin()] if "repetition_penalty" in options else [])
    for seed in (0, 1, 2, 3, 2**64 - 1):
        sampling = Sampling(**options, seed=seed)
        expected = binding.sample(logits, binding.SamplingRecord(**vars(sampling)), 77, penalised)
        assert backend.choose(1, sampling, 77, penalised) == expected
