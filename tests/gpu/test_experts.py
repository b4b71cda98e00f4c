"""The CUDA kernels of SparseExperts."""

import numpy as np
import pytest

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.cuda import tuning
from edgespec.backends.plan import Plan
from edgespec.errors import BackendError
from edgespec.selftest.compare import compare
from edgespec.tree import Tree
from tests.support import experts, guarantee
from tests.support.experts import KINDS, one_layer
from tests.support.graphs import all_logits, relative_error
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.kernels

TOLERANCES = {4: 3e-3, 8: 3e-3, 16: 3e-3, 32: 2e-5}


@pytest.mark.parametrize("variant", ["output", "output_blockffn_v1"])
def test_the_layer_vector(cuda, variant, tmp_path):
    backend = cuda(experts.layer_vector_model(tmp_path, variant))
    experts.assert_gives_the_layer_vector(backend, variant)


@pytest.mark.parametrize("bits", [4, 8, exhaustive_only(16), 32])
@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_the_reference(cuda, kind, bits, tmp_path):
    model = one_layer(tmp_path, bits, kind)
    found = compare(cuda(model), model, (1, 7, 9, 17, 64, 150))
    assert found.worst < TOLERANCES[bits], found.errors
    assert found.uneven == []


@pytest.mark.parametrize(("share", "read"), [(0, 0), (1, 11)])
def test_no_expert_and_every_expert(cuda, share, read, tmp_path):
    model = one_layer(tmp_path, 32, "deco", share)
    token = int(np.flatnonzero(experts.chosen_by(model, range(83)).sum(axis=1) == read)[0])
    backend, tree = cuda(model), Tree.chain([token] * 3)
    assert relative_error(all_logits(backend, tree), model.reference([], tree)) < TOLERANCES[32]
    assert backend.experts_read() == read


@pytest.mark.parametrize(
    ("bits", "kind", "splits"),
    [
        (4, "deco", 3),
        (8, "top-k", 4),
        (4, "wide and bare", 2),
        exhaustive_only(16, "wide and bare", 2),
        (32, "deco", 1),
    ],
)
def test_rows_ignore_each_other_and_unchosen_experts(
    cuda, bits, kind, splits, tmp_path, monkeypatch
):
    monkeypatch.setattr(tuning, "count_splits", lambda layout, _: min(splits, layout.chunks))
    model = one_layer(tmp_path, bits, kind, hidden=150)
    sparse, tree = cuda(model), Tree.chain([1, 2, 3])
    assert relative_error(all_logits(sparse, tree), model.reference([], tree)) < TOLERANCES[bits]
    experts.assert_rows_ignore_each_other(sparse, cuda(model, dense_experts=True))


def test_random_trees_equal_plain_decoding(cuda, tmp_path):
    model = experts.with_attention(tmp_path, 4)
    guarantee.assert_trees_equal_plain_decoding(cuda(model), cuda(model), seed=0)


def test_a_row_that_is_not_finite_spoils_only_its_descendants(cuda, tmp_path):
    model = guarantee.poison_token_7(experts.with_attention(tmp_path, 8), np.nan)
    guarantee.assert_token_7_spoils_only_its_descendants(cuda(model))


@pytest.mark.parametrize(("bits", "kind"), [(4, "deco"), (8, "top-k"), (32, "v1")])
def test_an_inactive_experts_weights_are_never_read(cuda, emulator, bits, kind, tmp_path):
    model = one_layer(tmp_path, bits, kind)
    backend, (folder,) = cuda(model), tmp_path.glob("build-*")
    layer = Plan.read(BuildFiles.of(folder)).operators[-2]
    length = layer.down.offset + layer.down.bytes - layer.up.offset
    assert 0 <= layer.up.stride - length < 256

    def forbid(expert):
        start = backend.memory.weights + layer.up.offset + int(expert) * layer.up.stride
        emulator["forbidden_start"], emulator["forbidden_end"] = start, start + length

    # Rows that only pad a step still hold these tokens, and must choose nothing.
    backend.verify(Tree.chain(list(range(64))))
    for tokens in ([3], [3, 4], [3] * 17):
        union = experts.chosen_by(model, tokens).any(axis=0)
        assert 0 < union.sum() < len(union)
        for expert in np.flatnonzero(~union)[:6]:
            forbid(expert)
            backend.verify(Tree.chain(tokens))
    forbid(np.flatnonzero(union)[0])
    with pytest.raises(BackendError):
        backend.verify(Tree.chain([3]))
    assert "forbidden memory" in emulator.take_fault()


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("family", ["deco", "granitemoe"])
def test_sparse_equals_dense_and_speculative_equals_plain(sparse_bundles, family):
    experts.assert_all_ways_give_the_same_tokens(sparse_bundles[family], "cuda")
