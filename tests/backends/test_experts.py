"""SparseExperts in the reference, on the CPU and in onnxruntime."""

import contextlib
import dataclasses

import numpy as np
import pytest

from edgespec.backends.cpu.backend import CpuBackend
from edgespec.backends.onnxruntime.build import OnnxRuntimeBuilder
from edgespec.bundle import reference
from edgespec.bundle.graph import Graph, check_graph
from edgespec.bundle.onnx_graph import read_graph, write_graph
from edgespec.selftest.compare import compare
from edgespec.tree import Tree
from tests.support import experts, guarantee
from tests.support.experts import KINDS, LAYER_VECTOR, one_layer
from tests.support.graphs import all_logits, relative_error

VARIANTS = ["output", "output_blockffn_v1"]
# Activations rounded to int8 pass through up to five products.
TOLERANCES = {4: 0.04, 8: 0.04, 16: 1e-5, 32: 1e-5}


def in_onnxruntime(model, dense=False):
    builder = OnnxRuntimeBuilder(1)
    builder.dense_experts = dense
    return model.open(builder, 700)


def assert_matches_reference(model, backend, tolerance):
    found = compare(backend, model, (1, 7, 64))
    assert found.worst < tolerance, found.errors


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_gives_the_layer_vector(variant, tmp_path):
    model = experts.layer_vector_model(tmp_path, variant)
    logits = reference.run_graph(model.graph, model.weights, range(5))
    np.testing.assert_allclose(logits, LAYER_VECTOR[variant], rtol=0, atol=LAYER_VECTOR["atol"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cpu_gives_the_layer_vector(variant, isa, tmp_path):
    backend = experts.layer_vector_model(tmp_path, variant).backend(isa)
    experts.assert_gives_the_layer_vector(backend, variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_onnxruntime_gives_the_layer_vector(variant, tmp_path):
    backend = in_onnxruntime(experts.layer_vector_model(tmp_path, variant))
    experts.assert_gives_the_layer_vector(backend, variant)


@pytest.mark.other_isas_only_with(bits=[8])
@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_matches_the_reference(kind, bits, isa, tmp_path):
    model = one_layer(tmp_path, bits, kind)
    assert_matches_reference(model, model.backend(isa, threads=2), TOLERANCES[bits])


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize("kind", KINDS)
def test_onnxruntime_matches_the_reference(kind, bits, tmp_path):
    model = one_layer(tmp_path, bits, kind)
    assert_matches_reference(model, in_onnxruntime(model), 1e-5)
    dense = in_onnxruntime(model, dense=True)
    assert_matches_reference(model, dense, 1e-5)
    dense.verify(Tree.chain([0]))
    assert dense.experts_read() == dense.experts == KINDS[kind][0].experts


@pytest.mark.parametrize(("share", "read"), [(0, 0), (1, 11)])
def test_no_expert_and_every_expert(share, read, tmp_path):
    model = one_layer(tmp_path, 32, "deco", share)
    token = int(np.flatnonzero(experts.chosen_by(model, range(83)).sum(axis=1) == read)[0])
    tree = Tree.chain([token] * 3)
    for backend in (model.backend("portable"), in_onnxruntime(model)):
        assert relative_error(all_logits(backend, tree), model.reference([], tree)) < 1e-5
        assert backend.experts_read() == read


@pytest.mark.other_isas_only_with(bits=[4])
@pytest.mark.parametrize(("bits", "kind"), [(4, "deco"), (8, "top-k"), (16, "v1"), (32, "deco")])
def test_rows_ignore_each_other_the_threads_and_unchosen_experts(bits, kind, isa, tmp_path):
    model = one_layer(tmp_path, bits, kind, hidden=300)
    dense = model.backend(isa, threads=3, dense_experts=True)
    experts.assert_rows_ignore_each_other(model.backend(isa), dense)


def test_a_wave_of_one_expert_with_every_row(tmp_path):
    backend = one_layer(tmp_path, 8, "top-k").backend("portable", threads=2)
    alone = all_logits(backend, Tree.chain([5]))[0]
    backend.prefill([5] * 512, 511)
    assert backend.logits(511).tobytes() == alone.tobytes()


@pytest.mark.other_isas_only_with(bits=[8])
@pytest.mark.parametrize("bits", [8, 32])
def test_random_trees_equal_plain_decoding(bits, isa, tmp_path):
    model = experts.with_attention(tmp_path, bits)
    guarantee.assert_trees_equal_plain_decoding(model.backend(isa), model.backend(isa, 2), bits)


def test_a_row_that_is_not_finite_spoils_only_its_descendants(tmp_path):
    model = guarantee.poison_token_7(experts.with_attention(tmp_path, 8), np.nan)
    guarantee.assert_token_7_spoils_only_its_descendants(model.backend("portable"))


def test_a_fifth_of_the_random_experts_are_active_and_it_varies(tmp_path):
    counts = experts.chosen_by(one_layer(tmp_path, 8, "v1", hidden=200), range(83)).sum(axis=1)
    assert 0.15 < counts.mean() / 35 < 0.25
    assert len(set(counts)) > 4


@pytest.mark.parametrize("kind", KINDS)
def test_the_graph_is_read_back_as_it_was_written(kind, tmp_path):
    graph = one_layer(tmp_path, 4, kind).graph
    operators = [
        dataclasses.replace(op, epsilon=0.5) if hasattr(op, "epsilon") else op
        for op in graph.operators
    ]
    write_graph(Graph(tuple(operators), 32), tmp_path / "model.onnx")
    assert list(read_graph(tmp_path / "model.onnx").operators) == operators


def test_shapes_that_do_not_fit_are_refused(tmp_path):
    *before, op, head = one_layer(tmp_path, 8, "deco").graph.operators
    for change in [
        {"experts": 9},
        {"top_k": 12},
        {"router": op.up.rows(0, 12)},
        {"up": op.up.rows(0, 200)},
        {"down": op.down.rows(0, 450)},
        {"gate_scales": op.norm},
        {"activation_norm": op.norm},
        {"residual": "nothing"},
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            check_graph(Graph((*before, dataclasses.replace(op, **change), head), 16))


def test_mutated_plans_are_refused_or_harmless(tmp_path):
    plan, weights = one_layer(tmp_path, 8, "deco").packed()
    size, random, refused = len(plan) // 6 // 4, np.random.default_rng(0), 0
    for _ in range(1500):
        words = np.frombuffer(plan, np.int32).copy()
        value = random.choice([-1, 0, 1, 2, 4, 11, 12, 40, 64, 600, weights.size - 4, 2**31 - 1])
        words[4 * size + random.integers(size)] = value
        refused += 1
        with contextlib.suppress(ValueError):
            options = {"cache_bits": 16, "isa": "portable", "threads": 1, "context": 8}
            CpuBackend(words.tobytes(), weights, **options).verify(Tree([0, 1, 2], [-1, 0, 0]))
            refused -= 1
    assert 300 < refused < 1400
