"""Attention for a tree of rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, TensorType, is_vector
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats, Tensor

MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class TreeAttention(Operator):
    """Optional Q/K norm, RoPE, the KV write, and attention over the context and the ancestors.

    A row of the input holds the queries, then the keys, then the values.
    """

    input: str
    output: str
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: Tensor
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    #: A row sees only so many positions, its own included. 0 is no limit.
    window: int = 0
    #: The rows are a chain, and each sees the later ones too.
    bidirectional: bool = False

    step_inputs = ("parents", "past_length")
    cache_name = "kv"
    always_written = ("query_norm", "key_norm", "epsilon")

    @property
    def output_width(self) -> int:
        return self.heads * self.head_dim

    def cache_type(self, cache_bits: int) -> TensorType:
        return f"float{cache_bits}", (2, self.kv_heads, "capacity", self.head_dim)

    def fits(self, widths: Mapping[str, int]) -> bool:
        return (
            0 < self.kv_heads <= self.heads
            and self.heads % self.kv_heads == 0
            and 0 < self.head_dim <= MAX_HEAD_DIM
            and self.head_dim % 2 == 0
            and self.window >= 0
            and widths.get(self.input) == (self.heads + 2 * self.kv_heads) * self.head_dim
            and is_vector(self.frequencies, self.head_dim // 2)
            and is_vector(self.query_norm, self.head_dim)
            and is_vector(self.key_norm, self.head_dim)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x, ancestry = values[self.input], forward.ancestry
        by_head = x.reshape(len(x), -1, self.head_dim).transpose(1, 0, 2)
        q, k, v = np.split(by_head, [self.heads, self.heads + self.kv_heads])
        angles = ancestry.positions[:, None] * forward.weights.read(self.frequencies)
        q = _rotate(forward.normalise(q, self.query_norm, self.epsilon), angles)
        k = _rotate(forward.normalise(k, self.key_norm, self.epsilon), angles)

        group = self.heads // self.kv_heads
        k, v = (_round_for_cache(kv, forward.cache_bits).repeat(group, axis=0) for kv in (k, v))
        visible = ancestry.visible | self.bidirectional
        if self.window:
            visible &= ancestry.positions[:, None] - ancestry.positions < self.window
        scores = np.where(visible, q @ k.swapaxes(1, 2) * self.scale, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended: Floats = shares @ v / shares.sum(axis=-1, keepdims=True)
        return attended.transpose(1, 0, 2).reshape(len(x), -1)


def _rotate(vectors: Floats, angles: Floats) -> Floats:
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = np.split(vectors, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _round_for_cache(x: Floats, bits: int) -> Floats:
    """A row that would overflow fp16 is scaled by a power of two while it is rounded."""
    if bits == 32:
        return x
    _, exponent = np.frexp(np.abs(x).max(axis=-1, keepdims=True))
    scale = np.exp2(np.maximum(exponent - 15, 0)).astype(np.float32)
    rounded: Floats = (x / scale).astype(np.float16).astype(np.float32) * scale
    return rounded
