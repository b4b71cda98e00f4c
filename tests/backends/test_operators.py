"""The CPU kernels against the NumPy definition of each operator."""

import numpy as np
import pytest

from edgespec.bundle import reference
from edgespec.bundle.ops.forward import product
from edgespec.bundle.tensors import Matrix, pack_nibbles
from edgespec.selftest.compare import compare
from edgespec.tree import TOP_K, Tree
from tests.support import targets
from tests.support.formats import INTEGER_FORMATS, ImportedModel, with_int8_activations
from tests.support.graphs import (
    FORMATS,
    VOCAB_SIZE,
    RandomModel,
    all_logits,
    random_tokens,
    relative_error,
)

# Integer weights meet int8 activations, whose steps are about 1% of their spread. An fp16 cache can
# round a value the other way than the reference does.
TOLERANCES = {4: 0.04, 8: 0.04, 16: 1e-3, 32: 2e-5}
ROWS = (1, 2, 3, 5, 7, 8, 9, 17, 63, 64)


def assert_matches_reference(model, isa, context_length=0, rows=ROWS, multiply=product):
    found = compare(model.backend(isa, threads=2), model, rows, context_length, multiply)
    assert found.worst < TOLERANCES[model.bits], found.errors
    assert found.uneven == []


@pytest.mark.parametrize(("bits", "group_size"), FORMATS)
def test_embed_linear_and_head(isa, bits, group_size, tmp_path):
    assert_matches_reference(RandomModel(tmp_path, bits, group_size).add_mlp().finish(), isa)


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_a_tied_table_is_packed_once(isa, bits, tmp_path):
    model = RandomModel(tmp_path, bits, hidden=600)
    untied = model.finish().packed()[1].size
    assert model.finish(head=model.operators[0].weight).packed()[1].size < 0.55 * untied
    assert_matches_reference(model, isa, rows=[5])


@pytest.mark.other_isas_only_with(bits=[16])
@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "qk_norm", "context"),
    [(1, 1, 2, False, 0), (6, 2, 20, True, 100), (7, 1, 64, False, 127), (3, 3, 128, True, 270)],
)
def test_tree_attention(isa, bits, heads, kv_heads, head_dim, qk_norm, context, tmp_path):
    model = RandomModel(tmp_path, bits).add_attention(heads, kv_heads, head_dim, qk_norm)
    assert_matches_reference(model.finish(), isa, context, rows=(1, 7, 64))


def test_keys_and_values_beyond_the_fp16_range(isa, tmp_path):
    model = RandomModel(tmp_path, 16).add_attention(qk_norm=True, spread=12_000).finish()
    values = dict(reference.run_operators(model.graph, model.weights, range(VOCAB_SIZE)))
    assert np.abs(values["x1"]).max() > 2e5
    assert_matches_reference(model, isa, 20, rows=[9])


@pytest.mark.parametrize(("bits", "group_size"), INTEGER_FORMATS)
def test_integer_products_are_exact(isa, bits, group_size, tmp_path):
    model = ImportedModel(tmp_path, [(bits, group_size)], hidden=141).finish()
    tree = Tree.chain([*range(9), 10, 11])  # token 9 is all zeros
    assert (
        relative_error(
            all_logits(model.backend(isa), tree), model.reference([], tree, with_int8_activations)
        )
        < 1e-5
    )


@pytest.mark.parametrize(("bits", "value"), [(4, 15), (8, 127), (8, -128)])
@pytest.mark.parametrize("pattern", [(1, 1), (-1, -1), (1, -1), (1, 0), (0.5, 0.5, 1, 0)])
def test_extreme_operands_do_not_saturate(isa, bits, value, pattern, tmp_path):
    model = RandomModel(tmp_path, 32, hidden=64)
    rows = np.resize(np.float32(pattern), (VOCAB_SIZE, 64))
    model.operators[0] = type(model.operators[0])("x0", Matrix(32, 32, 64, model.tensor(rows)))
    ones = model.tensor(np.ones((VOCAB_SIZE, 2), np.float16))
    if bits == 8:
        head = Matrix(8, 32, 64, model.tensor(np.full(rows.shape, value, np.int8)), ones)
    else:
        nibbles = pack_nibbles(np.full(rows.shape, value, np.uint8))
        head = Matrix(4, 32, 64, model.tensor(nibbles), ones, ones)
    model.vector = lambda length: model.tensor(np.ones(length, np.float32))
    tree = Tree.chain([0])
    logits = all_logits(model.finish(head).backend(isa), tree)
    # 31.5 may round either way. Saturation would be off by half.
    np.testing.assert_allclose(
        logits, model.reference([], tree, with_int8_activations), rtol=0.04, atol=1e-3
    )


def test_predictions_are_the_softmax_top_k(isa, tmp_path):
    backend = RandomModel(tmp_path, 8).finish().backend(isa, threads=2)
    tokens = random_tokens(np.random.default_rng(0), 200)
    predictions = backend.prefill(tokens, 30)
    assert predictions.ids.shape == (170, TOP_K)
    for row in (30, 71, 72, 135, 199):
        logits = all_logits(backend, Tree.chain([tokens[row]]))[0].astype(np.float64)
        best = np.argsort(-logits, kind="stable")[:TOP_K]
        assert predictions.ids[row - 30].tolist() == best.tolist()
        expected = np.exp(logits[best]) / np.exp(logits).sum()
        np.testing.assert_allclose(predictions.probabilities[row - 30], expected, rtol=1e-5)


def test_ties_go_to_the_lowest_id(isa, tmp_path):
    model = RandomModel(tmp_path, 32)
    head = Matrix(32, 32, 45, model.tensor(np.zeros((VOCAB_SIZE, 64), np.float32)))
    predictions = model.finish(head).backend(isa).verify(Tree.chain([5]))
    assert predictions.ids[0].tolist() == list(range(TOP_K))


def test_an_arm_core_gets_the_best_kernels_that_it_can_run():
    assert targets.isas_of(targets.arm_command("max")) == ["neon-i8mm", "neon-dot", "portable"]
    assert targets.isas_of(targets.arm_command("cortex-a76")) == ["neon-dot", "portable"]
    assert targets.isas_of(targets.arm_command("cortex-a72")) == ["portable"]
