"""Attention for a tree of rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.ops.base import Operator, TensorType, is_vector
from edgespec.bundle.ops.forward import ForwardPass, rms_norm, sigmoid
from edgespec.bundle.tensors import Floats, Tensor

MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class TreeAttention(Operator):
    """Optional Q/K norm, RoPE, the KV write, and attention over the context and the ancestors.

    A row of the input holds the queries, then the keys, then the values, then any gates.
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
    #: RMSNorm of each head's value, with no gain.
    value_norm: bool = False
    #: Each element of the output is multiplied by the sigmoid of its gate.
    output_gate: bool = False
    #: It is `bidirectional` in a step that is an image.
    mutual_images: bool = False
    #: M-RoPE: for each row and each frequency, what is added to the position that RoPE turns by.
    shifts: str | None = None

    step_inputs = ("parents", "past_length")
    cache_name = "kv"
    marks_layer = True
    always_written = ("query_norm", "key_norm", "epsilon")

    @property
    def output_width(self) -> int:
        return self.heads * self.head_dim

    def cache_type(self, cache_bits: int) -> TensorType:
        return f"float{cache_bits}", (2, self.kv_heads, "capacity", self.head_dim)

    def fits(self, widths: Mapping[str, int]) -> bool:
        input_heads = self.heads * (1 + self.output_gate) + 2 * self.kv_heads
        return (
            heads_fit(self.heads, self.kv_heads, self.head_dim)
            and self.window >= 0
            and widths.get(self.input) == input_heads * self.head_dim
            and (self.shifts is None or widths.get(self.shifts) == self.head_dim // 2)
            and is_vector(self.frequencies, self.head_dim // 2)
            and is_vector(self.query_norm, self.head_dim)
            and is_vector(self.key_norm, self.head_dim)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x, ancestry = values[self.input], forward.ancestry
        ends = np.cumsum([self.heads, self.kv_heads, self.kv_heads])
        q, k, v, _ = np.split(by_head(x, self.head_dim), ends)
        shifts = np.float32(0) if self.shifts is None else values[self.shifts]
        angles = (ancestry.positions[:, None] + shifts) * forward.weights.read(self.frequencies)
        q = rotate(forward.normalise(q, self.query_norm, self.epsilon), angles)
        k = rotate(forward.normalise(k, self.key_norm, self.epsilon), angles)
        if self.value_norm:
            v = rms_norm(v, np.ones(1, np.float32), self.epsilon)
        k, v = (_round_for_cache(kv, forward.cache_bits) for kv in (k, v))
        forward.caches.append((k, v))

        is_mutual = self.bidirectional or (self.mutual_images and forward.state_rows.is_image)
        visible = ancestry.visible | is_mutual
        if self.window:
            visible &= ancestry.positions[:, None] - ancestry.positions < self.window
        y = attend(q, k, v, visible, self.scale)
        return y * sigmoid(x[:, -self.output_width :]) if self.output_gate else y


def heads_fit(heads: int, kv_heads: int, head_dim: int) -> bool:
    are_grouped = 0 < kv_heads <= heads and heads % kv_heads == 0
    return are_grouped and 0 < head_dim <= MAX_HEAD_DIM and head_dim % 2 == 0


def by_head(x: Floats, head_dim: int) -> Floats:
    """[heads, rows, head_dim]"""
    return x.reshape(len(x), -1, head_dim).transpose(1, 0, 2)


def attend(q: Floats, k: Floats, v: Floats, visible: NDArray[np.bool_], scale: float) -> Floats:
    k, v = (kv.repeat(len(q) // len(kv), axis=0) for kv in (k, v))
    scores = np.where(visible, q @ k.swapaxes(1, 2) * scale, -np.inf)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    attended: Floats = shares @ v / shares.sum(axis=-1, keepdims=True)
    return attended.transpose(1, 0, 2).reshape(len(visible), -1)


def rotate(vectors: Floats, angles: Floats) -> Floats:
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
