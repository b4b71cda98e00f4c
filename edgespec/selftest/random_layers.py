"""The operators that Gemma, LFM2 and Qwen3.5 have beyond Llama's, added to a random model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgespec.bundle.ops import (
    Activation,
    Gate,
    SharedAttention,
    TreeAttention,
    TreeConvolution,
    TreeDeltaNet,
)
from edgespec.selftest.random_model import EPSILON, RandomModel


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int = 128
    value_dim: int = 128

    @property
    def convolved_width(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.output_width

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_dim


def kv_caches(model: RandomModel) -> list[TreeAttention]:
    return [op for op in model.operators if isinstance(op, TreeAttention)]


def add_shared_attention(
    model: RandomModel, caches: list[TreeAttention], source: int, **options: Any
) -> RandomModel:
    """The newest value holds its queries."""
    kv_heads, dim = caches[source].kv_heads, caches[source].head_dim
    sizes = model.operators[-1].output_width // dim, kv_heads, dim, dim**-0.5
    vectors = model.frequencies(dim), model.vector(dim)
    model.operators.append(
        SharedAttention(model.newest, model.next_name, source, *sizes, *vectors, EPSILON, **options)
    )
    return model


def add_gate(model: RandomModel, gated: str, width: int, **options: Any) -> RandomModel:
    """The newest value is the gate. One column is a sigmoid, as for Qwen3.5's shared expert."""
    activation = Activation.SIGMOID if model.operators[-1].output_width == 1 else Activation.GELU
    model.operators.append(Gate(gated, model.newest, model.next_name, width, activation, **options))
    return model


def add_convolution(model: RandomModel, width: int, taps: int, *, gated: bool) -> RandomModel:
    """A gated one has a bias."""
    weight = model.tensor(model.random.normal(0, taps**-0.5, taps * width).astype(np.float32))
    bias = model.vector(width, 0) if gated else None
    model.operators.append(
        TreeConvolution(model.newest, model.next_name, width, taps, weight, bias, gated)
    )
    return model


def add_delta_net(model: RandomModel, shape: DeltaShape, stream: str) -> RandomModel:
    """With its convolution. The newest value holds the queries, keys, values and gates."""
    gate, heads = model.newest, shape.value_heads
    convolved = add_convolution(model, shape.convolved_width, 4, gated=False).newest
    rates = model.add_linear(2 * heads, expands=True, source=stream, bits=32).newest
    # Some heads remember hundreds of tokens, so that a wrong state shows.
    decay = model.tensor(-np.geomspace(0.003, 0.3, heads).astype(np.float32))
    sizes = shape.key_heads, heads, shape.key_dim, shape.value_dim
    vectors = decay, model.vector(heads, 0), model.vector(shape.value_dim)
    model.operators.append(
        TreeDeltaNet(convolved, gate, rates, model.next_name, *sizes, *vectors, EPSILON)
    )
    return model
