"""A row's logits depend on its token, its position and its ancestors, to the last bit."""

import platform

import numpy as np
import pytest

from edgespec.native import binding
from tests.support import experts, guarantee, targets
from tests.support.graphs import RandomModel, all_logits, random_tokens, random_tree
from tests.support.guarantee import decode_plainly, two_layers
from tests.support.marks import exhaustive_only

BITS = [4, 8, 16, 32]
OTHERS = ["avx512-vnni", "avx512", "neon-i8mm", "neon-dot"]


@pytest.mark.other_isas_only_with(bits=[8])
@pytest.mark.parametrize("bits", BITS)
def test_random_trees_equal_plain_decoding(isa, bits, tmp_path):
    model = two_layers(tmp_path, bits)
    plain, speculative = model.backend(isa, threads=1), model.backend(isa, threads=3)
    guarantee.assert_trees_equal_plain_decoding(plain, speculative, seed=bits)


@pytest.mark.other_isas_only_with(bits=[4])
@pytest.mark.parametrize("bits", [4, 8, exhaustive_only(16), exhaustive_only(32)])
def test_chunks_threads_and_rewinding_change_nothing(isa, bits, tmp_path):
    model, random = two_layers(tmp_path, bits), np.random.default_rng(0)
    tokens = random_tokens(random, 520)
    results = set()
    for threads, chunk in [(1, 512), (2, 128), (5, 37)]:
        backend = model.backend(isa, threads)
        backend.prefill_rows = chunk
        backend.append(tokens[:50] + random_tokens(random, threads * 20))
        backend.rewind(50 * (threads > 1))
        backend.append(tokens[50 * (threads > 1) : -3])
        results.add(decode_plainly(backend, tokens[-3:]).tobytes())
    assert len(results) == 1


def assert_agrees_with_avx2(other, model, context, trees, monkeypatch, tmp_path):
    if "avx2" not in binding.supported_isas():
        pytest.skip(f"the comparison is with AVX2, which this {platform.machine()} CPU lacks")

    def run(isa):
        backend = model.backend(isa)
        backend.append(context)
        return np.vstack([all_logits(backend, tree) for tree in trees])

    expected = run("avx2")
    np.testing.assert_array_equal(run(targets.activate(other, monkeypatch, tmp_path)), expected)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("other", [*OTHERS, "portable-on-arm"])
def test_instruction_sets_agree_bit_for_bit(bits, other, tmp_path, monkeypatch):
    model, random = two_layers(tmp_path, bits), np.random.default_rng(0)
    context = random_tokens(random, 150)
    trees = [random_tree(random, rows) for rows in (21, *range(1, 10))]
    assert_agrees_with_avx2(other, model, context, trees, monkeypatch, tmp_path)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("other", OTHERS)
def test_instruction_sets_agree_on_experts(bits, other, tmp_path, monkeypatch):
    model, random = experts.with_attention(tmp_path, bits), np.random.default_rng(0)
    trees = [random_tree(random, rows) for rows in (1, 2, 7, 33)]
    assert_agrees_with_avx2(other, model, [], trees, monkeypatch, tmp_path)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_descendants(isa, bits, poison, tmp_path):
    model = guarantee.with_token_7_poisoned(tmp_path, bits, poison)
    guarantee.assert_token_7_spoils_only_its_descendants(model.backend(isa))


@pytest.mark.parametrize(("rows", "first"), [(64, 0), (37, 0), (40, 5)])
def test_rows_beyond_those_held_of_a_large_vocabulary_keep_their_bits(rows, first, tmp_path):
    model = RandomModel(tmp_path, 8, hidden=16, vocab_size=150_000).add_attention(2, 1, 8)
    backend = model.finish(soft_cap=30).backend(binding.supported_isas()[0], threads=2)
    tree = random_tree(np.random.default_rng(rows), rows)
    predictions = backend.verify(tree, first_logit_row=first)
    logits = {row: backend.logits(row) for row in reversed(range(first, rows))}
    for row, found in logits.items():
        backend.rewind(0)
        expected = decode_plainly(backend, [tree.tokens[r] for r in tree.path_to(row)])[-1]
        assert found.tobytes() == expected.tobytes()
        assert predictions.ids[row - first, 0] == expected.argmax()
