"""A row's logits depend on its token, its position and its ancestors, to the last bit."""

import platform

import numpy as np
import pytest

from edgespec.native import binding
from tests.support import guarantee, targets
from tests.support.graphs import all_logits, random_tokens, random_tree
from tests.support.guarantee import decode_plainly, two_layers
from tests.support.marks import exhaustive_only

BITS = [4, 8, 16, 32]


@pytest.mark.parametrize("bits", BITS)
def test_random_trees_equal_plain_decoding(isa, bits, tmp_path):
    model = two_layers(tmp_path, bits)
    plain, speculative = model.backend(isa, threads=1), model.backend(isa, threads=3)
    guarantee.assert_trees_equal_plain_decoding(plain, speculative, seed=bits)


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


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("other", ["avx512-vnni", "avx512", "neon-dot", "portable-on-arm"])
def test_instruction_sets_agree_bit_for_bit(bits, other, tmp_path, monkeypatch):
    if "avx2" not in binding.supported_isas():
        pytest.skip(f"the comparison is with AVX2, which this {platform.machine()} CPU lacks")
    model, random = two_layers(tmp_path, bits), np.random.default_rng(0)
    context, tree = random_tokens(random, 150), random_tree(random, 21)

    def run(isa):
        backend = model.backend(isa)
        backend.append(context)
        return all_logits(backend, tree)

    expected = run("avx2")
    np.testing.assert_array_equal(run(targets.activate(other, monkeypatch, tmp_path)), expected)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_descendants(isa, bits, poison, tmp_path):
    model = guarantee.with_token_7_poisoned(tmp_path, bits, poison)
    guarantee.assert_token_7_spoils_only_its_descendants(model.backend(isa))
