"""On the GPU too, a row's logits depend on its token, position and ancestors, to the last bit."""

import numpy as np
import pytest

import edgespec
from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda import tuning
from edgespec.bundle.tensors import USUAL_GROUP_SIZES
from edgespec.tree import Tree
from tests.support import guarantee
from tests.support.graphs import RandomModel, all_logits, random_tokens, random_tree
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.kernels

BITS = [4, 8, exhaustive_only(16), 32]


@pytest.mark.parametrize("bits", BITS)
def test_random_trees_equal_plain_decoding(cuda, bits, tmp_path):
    model = guarantee.two_layers(tmp_path, bits)
    guarantee.assert_trees_equal_plain_decoding(cuda(model), cuda(model), seed=bits)


@pytest.mark.parametrize("bits", BITS)
def test_rows_are_the_same_among_any_number_of_others(cuda, bits, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "count_splits", lambda layout, _: min(2, layout.chunks))
    backend = cuda(
        RandomModel(tmp_path, bits, USUAL_GROUP_SIZES[bits], hidden=1100).add_attention().finish()
    )
    random = np.random.default_rng(0)
    backend.append(random_tokens(random, 9))
    tree = random_tree(random, 64)
    expected = all_logits(backend, tree)
    for rows in (1, 2, 7, 8, 9, 17, 33):
        logits = all_logits(backend, Tree(tree.tokens[:rows], tree.parents[:rows]))
        assert logits.tobytes() == expected[:rows].tobytes(), f"{rows} rows"


@pytest.mark.parametrize("bits", [4, 32])
def test_chunks_and_rewinding_change_nothing(cuda, bits, tmp_path):
    model, random = guarantee.two_layers(tmp_path, bits), np.random.default_rng(0)
    tokens, results = random_tokens(random, 520), set()
    for chunk, kept in [(512, 0), (100, 50), (13, 50)]:
        backend = cuda(model)
        backend.prefill_rows = chunk
        backend.append(tokens[:50] + random_tokens(random, 30))
        backend.rewind(kept)
        backend.append(tokens[kept:-3])
        results.add(guarantee.decode_plainly(backend, tokens[-3:]).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("head_dim", [64, 20])
def test_sharing_a_context_among_blocks_changes_nothing(cuda, head_dim, tmp_path, monkeypatch):
    model, random = (
        RandomModel(tmp_path, 16).add_attention(2, 1, head_dim).finish(),
        np.random.default_rng(0),
    )
    # The tree reaches from the second segment into the third.
    context, tree = random_tokens(random, 8 * KV_BLOCK_TOKENS - 3), random_tree(random, 20)
    results = set()
    for blocks in (1, 2, 4, 9):
        monkeypatch.setattr(tuning, "attention_blocks", lambda *_, blocks=blocks: blocks)
        backend = cuda(model, 1100)
        backend.append(context)
        path = tree.path_to(19)
        results.add(all_logits(backend, tree)[path].tobytes())
        results.add(guarantee.decode_plainly(backend, [tree.tokens[r] for r in path]).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("bits", "head_dim"), [(16, 128), exhaustive_only(32, 64)])
def test_the_lean_loop_of_attention_gives_the_bits_of_the_general_one(
    cuda, bits, head_dim, tmp_path
):
    """Plain decoding takes a KV block as context from its last position on; a chunk does not."""
    backend = cuda(RandomModel(tmp_path, bits).add_attention(2, 1, head_dim).finish())
    tokens = random_tokens(np.random.default_rng(0), 2 * KV_BLOCK_TOKENS + 4)
    backend.append(tokens[:-8])
    in_a_chunk = all_logits(backend, Tree.chain(tokens[-8:]))
    assert guarantee.decode_plainly(backend, tokens[-8:]).tobytes() == in_a_chunk.tobytes()


def test_the_deepest_tree_that_is_no_chain(cuda, tmp_path):
    backend = cuda(RandomModel(tmp_path, 16).add_attention().finish())
    tokens = random_tokens(np.random.default_rng(0), KV_BLOCK_TOKENS + 64)
    backend.append(tokens[: KV_BLOCK_TOKENS - 1])
    tree = Tree(tokens[-64:], [-1, 0, 0, *range(2, 63)])
    path, following = tree.path_to(63), Tree.chain([1])
    speculative = all_logits(backend, tree)[path]
    backend.keep(path)
    after = all_logits(backend, following)
    backend.rewind(KV_BLOCK_TOKENS - 1)
    plain = guarantee.decode_plainly(backend, [*(tree.tokens[row] for row in path), 1])
    assert np.vstack([speculative, after]).tobytes() == plain.tobytes()


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_descendants(cuda, bits, poison, tmp_path):
    model = guarantee.with_token_7_poisoned(tmp_path, bits, poison)
    guarantee.assert_token_7_spoils_only_its_descendants(cuda(model))


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("weights", ["int8", "int4", *map(exhaustive_only, ["fp16", "fp32"])])
def test_racer_generates_the_tokens_of_plain_decoding(bundles, weights):
    answers = {}
    for drafter in ("none", "racer"):
        with edgespec.load(
            bundles[weights], backend="cuda", drafter=drafter, tree_size=12
        ) as model:
            answers[drafter] = [
                model.generate("one two one two one two", max_tokens=30, **options)
                for options in ({"temperature": 0}, {"temperature": 0.2, "top_k": 9, "seed": 3})
            ]
    for plain, racer in zip(answers["none"], answers["racer"], strict=True):
        assert racer.token_ids == plain.token_ids
        assert racer.backend == "cuda"
    assert sum(a.steps for a in answers["racer"]) < sum(a.steps for a in answers["none"])


@pytest.mark.parametrize("bits", [4, 32])
def test_saved_kv_blocks_come_back_exactly(cuda, bits, tmp_path):
    guarantee.assert_saved_kv_blocks_come_back_exactly(cuda(guarantee.two_layers(tmp_path, bits)))
