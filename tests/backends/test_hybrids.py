"""The CPU kernels of Gemma, LFM2 and Qwen3.5: against NumPy, and the guarantee with state."""

import numpy as np
import pytest

from edgespec.native import binding
from edgespec.tree import Tree
from tests.backends.test_guarantee import OTHERS, assert_agrees_with_avx2
from tests.backends.test_operators import assert_matches_reference
from tests.support import guarantee, hybrids
from tests.support.formats import with_int8_activations
from tests.support.graphs import all_logits, random_tokens, random_tree
from tests.support.marks import exhaustive_only

BEST = binding.supported_isas()[0]


@pytest.mark.other_isas_only_with(bits=[16])
@pytest.mark.parametrize("bits", [32, exhaustive_only(16), exhaustive_only(8)])
@pytest.mark.parametrize("layer", hybrids.LAYERS)
def test_each_layer_matches_its_definition(isa, layer, bits, tmp_path):
    """The reference rounds activations too: gates multiply that error, which would hide others."""
    model = hybrids.one_layer(layer, tmp_path, bits)
    assert_matches_reference(model, isa, 126, (1, 2, 7, 64, 70), with_int8_activations)


@pytest.mark.other_isas_only_with(bits=[4])
@pytest.mark.parametrize("bits", [8, exhaustive_only(4), exhaustive_only(32)])
@pytest.mark.parametrize("name", hybrids.MODELS)
def test_random_trees_equal_plain_decoding(isa, name, bits, tmp_path):
    model = hybrids.MODELS[name](tmp_path, bits)
    plain, speculative = model.backend(isa, threads=1), model.backend(isa, threads=3)
    guarantee.assert_trees_equal_plain_decoding(plain, speculative, seed=bits)


@pytest.mark.parametrize("name", hybrids.MODELS)
def test_chunks_and_rows_without_logits_change_nothing(name, tmp_path):
    model, tokens = hybrids.MODELS[name](tmp_path, 8), random_tokens(np.random.default_rng(0), 520)
    expected = guarantee.decode_plainly(model.backend(BEST), tokens)[-3:]
    for chunk in (1, 2, 37, 512):
        backend = model.backend(BEST, threads=2)
        backend.prefill_rows = chunk
        backend.append(tokens[:-20])
        backend.prefill(tokens[-20:], 17)
        assert (
            np.stack([backend.logits(row) for row in (17, 18, 19)]).tobytes() == expected.tobytes()
        )


def test_shared_caches_serve_the_later_rows_of_a_tree(tmp_path):
    backend, random = hybrids.like_gemma(tmp_path, 8).backend(BEST), np.random.default_rng(1)
    backend.append(random_tokens(random, 155))
    tree = random_tree(random, 40)
    expected = all_logits(backend, tree)
    backend.verify(tree, first_logit_row=25)
    assert np.stack([backend.logits(r) for r in range(25, 40)]).tobytes() == expected[25:].tobytes()


@pytest.mark.parametrize("name", hybrids.MODELS)
@pytest.mark.parametrize("other", OTHERS)
def test_instruction_sets_agree_bit_for_bit(name, other, tmp_path, monkeypatch):
    model, random = hybrids.MODELS[name](tmp_path, 8), np.random.default_rng(0)
    trees = [random_tree(random, rows) for rows in (1, 21)]
    assert_agrees_with_avx2(other, model, random_tokens(random, 40), trees, monkeypatch, tmp_path)


@pytest.mark.parametrize("name", hybrids.RECURRENT)
def test_the_deepest_walk(name, tmp_path):
    backend = hybrids.MODELS[name](tmp_path, 8).backend(BEST)
    hybrids.assert_the_deepest_walk_equals_plain_decoding(backend)


@pytest.mark.parametrize("name", hybrids.MODELS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_descendants(name, poison, tmp_path):
    backend = guarantee.poison_token_7(hybrids.MODELS[name](tmp_path, 8), poison).backend(BEST)
    guarantee.assert_token_7_spoils_only_its_descendants(backend)
    hybrids.assert_a_spoilt_row_leaves_no_trace(backend)


@pytest.mark.parametrize("name", hybrids.RECURRENT)
def test_snapshots(name, tmp_path):
    hybrids.assert_snapshots_come_back_exactly(hybrids.MODELS[name](tmp_path, 8).backend(BEST, 2))


def test_a_soft_cap_does_not_hide_an_infinite_logit(tmp_path):
    model = hybrids.RandomModel(tmp_path, 32)
    rows = np.ones((model.vocab_size, model.hidden), np.float32)
    rows[5, 0] = np.inf
    backend = model.finish(model.float_matrix(rows), soft_cap=30).backend(BEST)
    assert np.isnan(backend.verify(Tree.chain([1])).probabilities[0, 0])
