"""Random models with the operators of Gemma, LFM2 and Qwen3.5, and what each backend must pass."""

import numpy as np
import pytest

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.selftest import random_layers as layers
from edgespec.selftest.random_layers import DeltaShape
from edgespec.selftest.random_model import ExpertShape
from edgespec.tree import Tree
from tests.support.graphs import RandomModel, all_logits, random_tokens
from tests.support.guarantee import decode_plainly


def _back_to_stream(model, stream):
    return model.add_linear(model.hidden, expands=False, residual=stream)


def convolution(model, taps=3, width=21, gated=True):
    stream = model.newest
    model.add_linear(3 * width if gated else width + 5, expands=True)
    return _back_to_stream(layers.add_convolution(model, width, taps, gated=gated), stream)


def delta_net(model, sizes=(2, 4, 16, 80)):
    stream, shape = model.newest, DeltaShape(*sizes)
    model.add_linear(shape.convolved_width + shape.output_width, expands=True)
    return _back_to_stream(layers.add_delta_net(model, shape, stream), stream)


def attention(model, heads=4, kv_heads=2, head_dim=20, **options):
    stream, gates = model.newest, heads * options.get("output_gate", False)
    model.add_linear((heads + 2 * kv_heads + gates) * head_dim, expands=True)
    model.add_tree_attention(heads, kv_heads, head_dim, True, **options)
    return _back_to_stream(model, stream)


def shared_attention(model, source, heads=6, window=0):
    stream, caches = model.newest, layers.kv_caches(model)
    model.add_linear(heads * caches[source].head_dim, expands=True)
    return _back_to_stream(
        layers.add_shared_attention(model, caches, source, window=window), stream
    )


def geglu(model):
    stream = model.newest
    model.add_linear(2 * 37, expands=True, swiglu=True, gelu=True)
    model.add_linear(model.hidden, expands=False)
    return model.add_norm(scale=0.7, residual=stream, residual_scale=0.6)


def per_layer_gate(model):
    stream = model.newest
    slices = model.add_linear(3 * 19, expands=False).add_norm(groups=3).newest
    model.add_linear(19, expands=False, source=stream)
    return _back_to_stream(layers.add_gate(model, slices, 19, column=19), stream)


def shared_expert(model):
    stream = model.newest
    shared = model.add_linear(model.hidden, expands=True).newest
    model.add_linear(1, expands=True, source=stream, bits=32)
    return layers.add_gate(model, shared, model.hidden, residual=stream)


def _two_caches(model):
    attention(attention(model, window=30, value_norm=True), 2, 1, 48)
    return shared_attention(shared_attention(model, 0, window=30), 1, heads=3)


#: Each adds one new operator or option to a model.
LAYERS = {
    "gated convolution": convolution,
    "convolution of 8 taps": lambda model: convolution(model, 8, 530, gated=False),
    "DeltaNet": delta_net,
    "DeltaNet of 128": lambda model: delta_net(model, (1, 2, 128, 128)),
    "gated attention": lambda model: attention(model, output_gate=True),
    "heads of 512": lambda model: attention(model, 2, 1, 512, value_norm=True),
    "shared caches": _two_caches,
    "GeGLU": geglu,
    "GELU experts": lambda model: model.add_experts(ExpertShape(4, 40, top_k=4, gelu=True)),
    "per-layer gate": per_layer_gate,
    "shared expert": shared_expert,
}


def one_layer(name, folder, bits):
    return LAYERS[name](RandomModel(folder, bits)).finish(soft_cap=2.0 * (name == "GeGLU"))


def like_qwen(folder, bits):
    model = attention(delta_net(RandomModel(folder, bits)), output_gate=True)
    return shared_expert(delta_net(model, (1, 1, 32, 16))).finish()


def like_lfm2(folder, bits):
    return convolution(attention(convolution(RandomModel(folder, bits))), taps=5).finish()


def like_gemma(folder, bits):
    return per_layer_gate(geglu(_two_caches(RandomModel(folder, bits)))).finish(soft_cap=3.0)


MODELS = {"qwen": like_qwen, "lfm2": like_lfm2, "gemma": like_gemma}
RECURRENT = ["qwen", "lfm2"]


def assert_the_deepest_walk_equals_plain_decoding(backend):
    """A full binary tree needs the most states at once."""
    tokens = random_tokens(np.random.default_rng(0), 64)
    tree = Tree(tokens, [(row - 1) // 2 for row in range(64)])
    logits = all_logits(backend, tree)
    for leaf in (31, 32, 47, 62, 63):
        path = tree.path_to(leaf)
        assert backend.rewind(0) == 0
        plain = decode_plainly(backend, [tokens[row] for row in path])
        assert logits[path].tobytes() == plain.tobytes()


def assert_a_spoilt_row_leaves_no_trace(backend):
    """Token 7 is poisoned. Its row is rejected, and its chain is not kept."""
    expected = decode_plainly(backend, [1, 2, 4, 5])[-1]
    backend.rewind(0)
    backend.verify(Tree([1, 7, 2, 3, 4], [-1, 0, 0, 1, 2]))
    backend.keep([0, 2, 4])
    backend.prefill([7, 7, 7], 3)
    assert all_logits(backend, Tree.chain([5]))[0].tobytes() == expected.tobytes()


def assert_snapshots_come_back_exactly(backend):
    random, following = np.random.default_rng(0), Tree.chain([5, 6])
    backend.append(random_tokens(random, KV_BLOCK_TOKENS - 1))
    backend.verify(Tree([1, 2, 3, 4], [-1, 0, 0, 2]))
    backend.keep([0, 2, 3])
    length, snapshot = KV_BLOCK_TOKENS + 2, np.empty(backend.snapshot_bytes(), np.uint8)
    blocks = np.empty((2, backend.kv_block_bytes()), np.uint8)
    backend.save_snapshot(snapshot)
    for index, block in enumerate(blocks):
        backend.save_kv_block(index, block)
    assert backend.rewind(length) == length
    expected = all_logits(backend, following)

    backend.keep([0, 1])
    backend.restore_snapshot(length, snapshot)
    assert all_logits(backend, following).tobytes() == expected.tobytes()

    assert backend.rewind(length - 1) == 0
    with pytest.raises(ValueError, match="does not reach that snapshot"):
        backend.restore_snapshot(length, snapshot)
    backend.prefill(random_tokens(random, 9), 9)
    with pytest.raises(ValueError, match="all of a chain or none"):
        backend.keep(range(8))
    backend.keep(range(9))
    backend.restore_kv_block(KV_BLOCK_TOKENS, blocks[0])
    backend.restore_kv_block(length, blocks[1])
    with pytest.raises(ValueError, match="has not been restored"):
        backend.verify(following)
    backend.restore_snapshot(length, snapshot)
    assert all_logits(backend, following).tobytes() == expected.tobytes()
