"""A row's logits depend on its token, its position and its ancestors, to the last bit."""

import platform

import numpy as np
import pytest

from edgespec.backends.base import ATTENTION_SPLIT
from edgespec.native import binding
from edgespec.tree import Tree
from tests.support import targets
from tests.support.graphs import RandomModel, all_logits, random_tokens, random_tree

BITS = [4, 8, 16, 32]


def two_layers(folder, bits):
    model = RandomModel(folder, bits, 64).add_attention(qk_norm=True).add_mlp(50)
    return model.add_attention(5, 1, 16).finish()


def decode_plainly(backend, tokens):
    rows = []
    for token in tokens:
        rows.append(all_logits(backend, Tree.chain([token]))[0])
        backend.keep([0])
    return np.stack(rows)


@pytest.mark.parametrize("bits", BITS)
def test_random_trees_equal_plain_decoding(isa, bits, tmp_path):
    random, model = np.random.default_rng(bits), two_layers(tmp_path, bits)
    plain, speculative = model.backend(isa, threads=1), model.backend(isa, threads=3)
    history = random_tokens(random, 2 * ATTENTION_SPLIT - 40)
    plain.append(history)
    speculative.append(history)
    length, sizes = len(history), [64, 1, 2, 7, 8, 9, 33, 4]
    # Trees lie before, across and behind a split, and each builds on a side path of the last.
    while length < 2 * ATTENTION_SPLIT + 20:
        sizes.append(sizes.pop(0))
        tree = random_tree(random, sizes[-1])
        logits = all_logits(speculative, tree)
        for row in random.integers(len(tree), size=2):
            plain.rewind(length)
            path = tree.path_to(int(row))
            expected = decode_plainly(plain, [tree.tokens[r] for r in path])
            assert logits[path].tobytes() == expected.tobytes()
        speculative.keep(path)
        length += len(path)


@pytest.mark.parametrize("bits", BITS)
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
@pytest.mark.parametrize("other", ["avx512-vnni", "neon-dot", "portable-on-arm"])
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
    model = two_layers(tmp_path, bits)
    table = model.operators[0].weight
    tensor = table.scales or table.values
    with model.writer.path.open("r+b") as file:
        file.seek(tensor.offset + 7 * tensor.nbytes // table.outputs)
        file.write(np.array(poison, tensor.dtype).tobytes())
    backend = model.backend(isa)
    predictions = backend.verify(Tree([1, 7, 2, 3, 4], [-1, 0, 0, 1, 2]))
    assert np.isnan(predictions.probabilities[:, 0]).tolist() == [False, True, False, True, False]
    healthy = backend.logits(4)
    assert healthy.tobytes() == all_logits(backend, Tree.chain([1, 2, 4]))[2].tobytes()
