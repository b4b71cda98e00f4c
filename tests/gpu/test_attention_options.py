"""A window and bidirectional rows, on every backend."""

import dataclasses

import numpy as np
import pytest

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda import tuning
from edgespec.selftest.compare import compare, compare_blocks
from edgespec.tree import Tree
from tests.support import guarantee
from tests.support.graphs import RandomModel, all_logits, random_tokens, random_tree
from tests.support.marks import exhaustive_only, on_backends

pytestmark = pytest.mark.kernels

TOLERANCES = {16: 3e-3, 32: 2e-5}


def attention(folder, bits, head_dim=64, **options):
    """Straight after the Embed. On a GPU, only a head_dim that fills its slices has a lean loop."""
    model = RandomModel(folder, bits, hidden=5 * head_dim)
    return model.add_tree_attention(3, 1, head_dim, True, **options).finish()


@on_backends()
@pytest.mark.parametrize(
    ("bits", "head_dim", "window", "context"),
    [
        (32, 20, 1, 126),
        (32, 20, 5, 0),
        (16, 64, 260, 380),
        exhaustive_only(32, 64, 128, 250),
        exhaustive_only(16, 128, 129, 250),
        exhaustive_only(16, 20, 2**31 - 1, 130),
    ],
)
def test_a_window(opened, bits, head_dim, window, context, tmp_path):
    model = attention(tmp_path, bits, head_dim, window=window)
    backend = opened(model)
    found = compare(backend, model, (1, 7, 64, 200), context)
    assert found.worst < TOLERANCES[bits], found.errors
    assert found.uneven == [] or not backend.exact


@on_backends()
@pytest.mark.parametrize(
    ("bits", "window", "context"),
    [(32, 0, 0), (16, 0, 250), (32, 9, 126), exhaustive_only(16, 140, 380)],
)
def test_a_bidirectional_block(opened, bits, window, context, tmp_path):
    model = attention(tmp_path, bits, window=window, bidirectional=True)
    found = compare_blocks(opened(model), model, (1, 7, 16, 64), context)
    assert found.worst < TOLERANCES[bits], found.errors


@on_backends()
def test_a_block_is_a_short_chain(opened, tmp_path):
    backend = opened(attention(tmp_path, 16, bidirectional=True))
    refusal = "^bidirectional attention takes a chain of up to 64 rows$"
    with pytest.raises(ValueError, match=refusal):
        backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
    with pytest.raises(ValueError, match=refusal):
        backend.prefill([1] * 65, 64)


@pytest.mark.parametrize("builder", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("window", [3, 110, exhaustive_only(200)])
def test_with_a_window_trees_equal_plain_decoding(opened, window, tmp_path):
    model = attention(tmp_path, 16, window=window)
    guarantee.assert_trees_equal_plain_decoding(opened(model), opened(model), seed=window)


@pytest.mark.parametrize("builder", ["cpu", "cuda"], indirect=True)
def test_a_window_that_hides_nothing_moves_no_bit(opened, tmp_path):
    model, random = attention(tmp_path, 16), np.random.default_rng(0)
    context, tree, results = random_tokens(random, 250), random_tree(random, 20), set()
    for window in (0, 270):
        model.operators[-1] = dataclasses.replace(model.operators[-1], window=window)
        embed, _, head = model.graph.operators
        model.graph = dataclasses.replace(model.graph, operators=(embed, model.operators[-1], head))
        backend = opened(model)
        backend.append(context)
        results.add(all_logits(backend, tree).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("is_block", [False, True])
def test_sharing_a_window_among_thread_blocks_moves_no_bit(cuda, is_block, tmp_path, monkeypatch):
    """The window starts within the third segment of KV blocks, and ends in the fourth."""
    model = attention(tmp_path, 16, window=400, bidirectional=is_block)
    random, results = np.random.default_rng(0), set()
    context, tree = random_tokens(random, 1675), Tree.chain(random_tokens(random, 9))
    saved = []
    for blocks in (1, 2, 5):
        monkeypatch.setattr(tuning, "attention_blocks", lambda *_, blocks=blocks: blocks)
        backend = cuda(model, 1700)
        if not saved:
            backend.append(context)
            saved = list(np.empty((14, backend.kv_block_bytes()), np.uint8))
            for index, block in enumerate(saved):
                backend.save_kv_block(index, block)
        for index, block in enumerate(saved):
            backend.restore_kv_block(min((index + 1) * KV_BLOCK_TOKENS, len(context)), block)
        results.add((logits := all_logits(backend, tree)).tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(logits, model.reference(context, tree), atol=0.01)


def test_kv_blocks_before_the_window_are_not_read(cuda, emulator, tmp_path):
    backend, loaded = cuda(attention(tmp_path, 16, window=100)), []
    start = emulator["watched_start"] = backend.memory.caches[0]
    emulator["watched_end"] = start + backend.memory.capacity * (2 * 64 * 2 + 8)
    for _ in range(3):
        backend.append([1] * KV_BLOCK_TOKENS)
        with emulator.counting() as counts:
            backend.verify(Tree.chain([1]))
        loaded.append(counts["watched_bytes"])
    assert loaded[0] == loaded[1] == loaded[2] > backend.kv_block_bytes()
