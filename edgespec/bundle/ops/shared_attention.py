"""Attention over another layer's keys and values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, is_vector
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.ops.tree_attention import attend, by_head, heads_fit, rotate
from edgespec.bundle.tensors import Floats, Tensor


@dataclass(frozen=True)
class SharedAttention(Operator):
    """A TreeAttention whose input holds only queries, and which writes no cache."""

    input: str
    output: str
    #: Which TreeAttention has the cache, counting only those. It comes earlier in the graph.
    source: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: Tensor
    query_norm: Tensor | None = None
    epsilon: float = 0.0
    window: int = 0
    #: For a draft head, whose `source` is then among the caches that it borrows. Every row has the
    #: position after the kept ones, and sees only those. If it sees none, its output is zero.
    past_only: bool = False

    step_inputs = ("parents", "past_length")
    marks_layer = True
    always_written = ("query_norm", "epsilon", "window", "past_only")

    @property
    def output_width(self) -> int:
        return self.heads * self.head_dim

    def fits(self, widths: Mapping[str, int]) -> bool:
        return (
            heads_fit(self.heads, self.kv_heads, self.head_dim)
            and self.source >= 0
            and (self.window == 0 or self.window > self.past_only)
            and widths.get(self.input) == self.output_width
            and is_vector(self.frequencies, self.head_dim // 2)
            and is_vector(self.query_norm, self.head_dim)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x = values[self.input]
        if self.past_only and not forward.caches:
            return np.zeros_like(x)
        k, v = forward.caches[self.source]
        positions = key_positions = forward.ancestry.positions
        visible = forward.ancestry.visible
        if self.past_only:
            positions = np.full(len(x), k.shape[1], np.float32)
            key_positions = np.arange(k.shape[1], dtype=np.float32)
            visible = np.ones((len(x), k.shape[1]), np.bool_)
        if self.window:
            visible = visible & (positions[:, None] - key_positions < self.window)
        q = forward.normalise(by_head(x, self.head_dim), self.query_norm, self.epsilon)
        q = rotate(q, positions[:, None] * forward.weights.read(self.frequencies))
        return attend(q, k, v, visible, self.scale)
