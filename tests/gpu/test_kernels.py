"""The CUDA kernels against the NumPy definitions, on sizes that fill no tile, chunk or block."""

import numpy as np
import pytest

from edgespec.backends.cuda import tuning
from edgespec.bundle import reference
from edgespec.bundle.tensors import USUAL_GROUP_SIZES, Matrix
from edgespec.selftest.compare import compare
from edgespec.tree import Tree
from tests.support.graphs import FORMATS, VOCAB_SIZE, RandomModel, all_logits, relative_error
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.kernels

EXPORTED_FORMATS = [(4, 64), (8, 32), (16, 64), (32, 32)]
# Rounding to fp16 is off by up to 2^-11, and a path has about six such steps. Three tf32 products
# are off by about 2^-20.
TOLERANCES = {4: 3e-3, 8: 3e-3, 16: 3e-3, 32: 2e-5}


def assert_matches_reference(model, backend, context_length=0, rows=(1, 2, 7, 8, 9, 33, 64)):
    found = compare(backend, model, rows, context_length)
    assert found.worst < TOLERANCES[model.bits], found.errors
    assert found.uneven == []


@pytest.mark.parametrize(
    ("bits", "group_size"), [f if f in EXPORTED_FORMATS else exhaustive_only(*f) for f in FORMATS]
)
def test_embed_linear_and_head(cuda, bits, group_size, tmp_path):
    model = RandomModel(tmp_path, bits, group_size).add_mlp().finish()
    assert_matches_reference(model, cuda(model), rows=(1, 2, 7, 8, 9, 17, 33, 64, 70))


@pytest.mark.exhaustive
def test_two_group_sizes_in_one_model(cuda, tmp_path):
    model = RandomModel(tmp_path, 4, 64, hidden=2048).add_mlp(40).finish()
    assert [op.weight.group_size for op in model.graph.operators[1:3]] == [128, 64]
    assert_matches_reference(model, cuda(model), rows=(1, 9))


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize("splits", [1, 2, 9])
def test_long_rows_in_any_number_of_splits(cuda, bits, splits, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "count_splits", lambda layout, _: min(splits, layout.chunks))
    model = RandomModel(tmp_path, bits, USUAL_GROUP_SIZES[bits], hidden=1416).add_mlp(20)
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
        (20, 1, 96, False, 140),
        exhaustive_only(70, 1, 96, False, 140),
        (2, 1, 150, False, 129),
        (2, 1, 256, True, 90),
    ],
)
def test_tree_attention(cuda, bits, heads, kv_heads, head_dim, qk_norm, context, tmp_path):
    model = RandomModel(tmp_path, bits).add_attention(heads, kv_heads, head_dim, qk_norm).finish()
    assert_matches_reference(model, cuda(model), context, rows=(1, 7, 64, 70))


@pytest.mark.parametrize("blocks", [1, 2, 5])
def test_a_context_of_more_kv_blocks_than_thread_blocks(cuda, blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "attention_blocks", lambda *_: blocks)
    model = RandomModel(tmp_path, 16).add_attention(2, 1, 64).finish()
    assert_matches_reference(model, cuda(model, 1400), 1300, rows=(1, 9))


@pytest.mark.parametrize("bits", [4, 8])
def test_outputs_whose_scales_span_the_range_of_fp16(cuda, bits, tmp_path):
    """Each logit alone must be as good as in a matrix of outputs like itself."""
    model = RandomModel(tmp_path, bits, USUAL_GROUP_SIZES[bits], hidden=256)
    head, sizes = model.matrix(VOCAB_SIZE, 256, spread=1), np.geomspace(2e-4, 2e4, VOCAB_SIZE)
    groups = [model.weights.read(t) for t in head.tensors[1:]]
    groups = [model.tensor(np.float16(some * sizes[:, None])) for some in groups]
    backend = cuda(model.finish(Matrix(bits, head.group_size, 256, head.values, *groups)))
    tree = Tree.chain(list(range(32)))
    assert relative_error(all_logits(backend, tree).T, model.reference([], tree).T) < 1e-3


def test_an_int4_group_that_is_all_offset(cuda, tmp_path):
    model = RandomModel(tmp_path, 4, 64, hidden=128)
    head = model.matrix(VOCAB_SIZE, 128, spread=1e-3)
    zeros = model.tensor(np.zeros(head.scales.shape, np.float16))
    model.finish(Matrix(4, 64, 128, head.values, zeros, head.offsets))
    assert_matches_reference(model, cuda(model), rows=[3])


@pytest.mark.parametrize("spread", [12_000, 1e-7])
def test_values_outside_the_fp16_range(cuda, spread, tmp_path):
    model = RandomModel(tmp_path, 32, hidden=64)
    model.operators[0] = type(model.operators[0])("x0", model.matrix(VOCAB_SIZE, 64, spread * 30))
    model.bits = 16
    model.add_linear(64, expands=False, residual="x0").finish()
    assert_matches_reference(model, cuda(model), rows=(3, 33))


def test_keys_and_values_beyond_the_fp16_range(cuda, tmp_path):
    model = RandomModel(tmp_path, 16).add_attention(2, 1, 64, True, spread=12_000).finish()
    values = dict(reference.run_operators(model.graph, model.weights, range(VOCAB_SIZE)))
    assert np.abs(values["x1"]).max() > 2e5
    assert_matches_reference(model, cuda(model), 270, rows=[9])
