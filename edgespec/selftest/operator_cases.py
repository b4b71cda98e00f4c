"""A random model for each operator, at the sizes that a shape gives it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.selftest.random_layers import (
    add_convolution,
    add_delta_net,
    add_shared_attention,
    kv_caches,
)
from edgespec.selftest.random_model import ExpertShape, RandomModel
from edgespec.selftest.shapes import GROUP_SIZES, LFM2_TAPS, SHAPES, Shape

FEW_TOKENS = 96
# It leaves out the first KV block for some rows of a step, and for others not.
WINDOW = KV_BLOCK_TOKENS - 3
SMALL_EXPERTS = (ExpertShape(7, 24), ExpertShape(4, 40, top_k=2))

#: The name, the sizes, a maker, and the tokens of context.
Case = tuple[str, str, Callable[[Path], RandomModel], int]


def operator_cases(shape: Shape, bits: int) -> Iterator[Case]:
    """A backend shows only logits, so each operator stands between an fp32 Embed and Head.

    Those two come first.
    """

    def start(folder: Path, width: int, table_bits: int = 32) -> RandomModel:
        return RandomModel(folder, bits, GROUP_SIZES[bits], width, FEW_TOKENS, table_bits)

    def end(model: RandomModel, width: int) -> RandomModel:
        return model.finish(model.matrix(FEW_TOKENS, width, bits=32))

    def embed(folder: Path) -> RandomModel:
        return end(start(folder, hidden, bits), hidden)

    def head(folder: Path) -> RandomModel:
        model = RandomModel(folder, bits, GROUP_SIZES[bits], hidden, vocab_size)
        return model.finish(model.table, shape.gemma.soft_cap if shape.gemma else 0)

    def linear(folder: Path, outputs: int, inputs: int, expands: bool, swiglu: bool) -> RandomModel:
        model = start(folder, inputs)
        residual = model.newest if outputs == inputs and not expands else None
        model.add_linear(
            outputs,
            expands=expands,
            swiglu=swiglu,
            residual=residual,
            gelu=swiglu and bool(shape.gemma),
        )
        return end(model, outputs // (2 if swiglu else 1))

    def norm(folder: Path) -> RandomModel:
        model = start(folder, hidden)
        model.add_norm(scale=0.5, residual=model.newest)
        return model.finish()

    def attention(folder: Path, options: dict[str, int]) -> RandomModel:
        model = start(folder, shape.qkv_width)
        model.add_tree_attention(shape.heads, shape.kv_heads, shape.head_dim, True, **options)
        return end(model, attended)

    def experts(folder: Path, width: int, layer: ExpertShape) -> RandomModel:
        model = start(folder, width).add_shared_direction()
        return end(model.add_experts(replace(layer, shared_width=0)), width)

    def family_layer(folder: Path, width: int, add: Callable[[RandomModel], object]) -> RandomModel:
        model = start(folder, width)
        add(model)
        return end(model, model.operators[-1].output_width)

    hidden, attended = shape.hidden, shape.heads * shape.head_dim
    # Tables of real models are int8, and a float one would take gigabytes.
    vocab_size = shape.vocab_size if bits == 8 else min(shape.vocab_size, 4099)
    yield "Embed", f"{FEW_TOKENS} x {hidden}", embed, 0
    yield "Head", f"{vocab_size} x {hidden}", head, 0
    yield "Norm", str(hidden), norm, 0
    for name, outputs, inputs, expands, swiglu in [
        ("Linear with norm and bias", shape.qkv_width, hidden, True, False),
        ("Linear", hidden, attended, False, False),
        (f"Linear with {'Ge' if shape.gemma else 'Swi'}GLU", 2 * shape.inner, hidden, True, True),
        ("Linear", hidden, shape.inner, False, False),
    ]:
        make = functools.partial(
            linear, outputs=outputs, inputs=inputs, expands=expands, swiglu=swiglu
        )
        yield name, f"{outputs} x {inputs}", make, 0
    for width, layer in _expert_layers(shape):
        routing = f"top {layer.top_k}" if layer.top_k else "ReLU"
        make = functools.partial(experts, width=width, layer=layer)
        yield "SparseExperts", f"{routing} of {layer.experts} x {layer.width} x {width}", make, 0
    if bits >= 16:
        sizes = f"{shape.heads} heads, {shape.kv_heads} KV heads of {shape.head_dim}"
        for name, options in [
            ("TreeAttention", {}),
            ("TreeAttention with a window", {"window": WINDOW}),
            ("TreeAttention of a block", {"window": 2 * WINDOW, "bidirectional": True}),
        ]:
            yield (
                name,
                sizes,
                functools.partial(attention, options=options),
                2 * KV_BLOCK_TOKENS - 5,
            )
    if bits == 16:
        for name, sizes, width, add in _family_layers(shape):
            make = functools.partial(family_layer, width=width, add=add)
            yield name, sizes, make, KV_BLOCK_TOKENS - 5


def _family_layers(shape: Shape) -> Iterator[tuple[str, str, int, Callable[[RandomModel], object]]]:
    """Those that only some families have: the name, the sizes, the input's width, and a maker."""
    heads, kv_heads, hidden = shape.heads, shape.kv_heads, shape.hidden
    if delta := shape.delta:
        yield (
            "TreeConvolution and TreeDeltaNet",
            f"{delta.value_heads} states of {delta.key_dim} x {delta.value_dim}",
            delta.convolved_width + delta.output_width,
            lambda model: add_delta_net(model, delta, model.newest),
        )
        yield (
            "TreeAttention with a gate",
            f"{heads} heads, {kv_heads} KV heads of {shape.head_dim}",
            shape.qkv_width + heads * shape.head_dim,
            lambda model: model.add_tree_attention(
                heads, kv_heads, shape.head_dim, True, output_gate=True
            ),
        )
    if "C" in shape.pattern:
        add = functools.partial(add_convolution, width=hidden, taps=LFM2_TAPS, gated=True)
        yield "TreeConvolution", f"{LFM2_TAPS} taps of {hidden}", 3 * hidden, add
    if shape.gemma and (dim := shape.gemma.full_head_dim):

        def both(model: RandomModel) -> None:
            model.add_tree_attention(heads, kv_heads, dim, True, value_norm=True)
            add_shared_attention(model, kv_caches(model), 0, window=WINDOW)

        sizes = f"{heads} heads, {kv_heads} KV heads of {dim}"
        yield "TreeAttention and SharedAttention", sizes, (heads + 2 * kv_heads) * dim, both


def _expert_layers(shape: Shape) -> list[tuple[int, ExpertShape]]:
    """With their hidden sizes. A dense shape borrows those of sparse models."""
    if shape.experts:
        return [(shape.hidden, shape.experts)]
    if shape == SHAPES["tiny"]:
        return [(shape.hidden, layer) for layer in SMALL_EXPERTS]
    return [(other.hidden, other.experts) for other in SHAPES.values() if other.experts]
