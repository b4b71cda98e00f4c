"""Gated DeltaNet, for a tree of rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, TensorType, is_vector
from edgespec.bundle.ops.forward import ForwardPass, sigmoid, silu
from edgespec.bundle.tensors import Floats, Tensor

MAX_STATE_DIM = 128
#: Both sizes of a head divide by this.
STATE_DIM_MULTIPLE = 16


@dataclass(frozen=True)
class TreeDeltaNet(Operator):
    """Each value head has a state S of [key_dim, value_dim]. A row starts from its parent's:

        alpha = exp(decay * softplus(a + rate_bias));  beta = sigmoid(b)
        S = alpha S;  delta = beta (v - S'k);  S = S + k delta';  o = S'q

    k and q have unit length, and q is also divided by sqrt(key_dim). Neighbouring value heads share
    a key head. The output is RMSNorm(o) * SiLU(z), per head.
    """

    #: The queries, then the keys, then the values.
    input: str
    #: Its last columns are z.
    gate: str
    #: Each value head's b, then each one's a.
    rates: str
    output: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    #: -exp(A_log)
    decay: Tensor
    rate_bias: Tensor
    norm: Tensor
    epsilon: float

    step_inputs = ("parents", "past_length")
    cache_name = "state"
    is_recurrent = True

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_dim

    def cache_type(self, cache_bits: int) -> TensorType:
        return "float32", (self.value_heads, self.key_dim, self.value_dim)

    def fits(self, widths: Mapping[str, int]) -> bool:
        dims = self.key_dim, self.value_dim
        return (
            0 < self.key_heads <= self.value_heads
            and self.value_heads % self.key_heads == 0
            and all(0 < dim <= MAX_STATE_DIM and dim % STATE_DIM_MULTIPLE == 0 for dim in dims)
            and widths.get(self.input) == 2 * self.key_heads * self.key_dim + self.output_width
            and widths.get(self.gate, 0) >= self.output_width
            and widths.get(self.rates) == 2 * self.value_heads
            and is_vector(self.decay, self.value_heads)
            and is_vector(self.rate_bias, self.value_heads)
            and is_vector(self.norm, self.value_dim)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x, read, heads = values[self.input], forward.weights.read, self.value_heads
        q, k = (self._unit(half) for half in np.split(x[:, : -self.output_width], 2, axis=1))
        v = x[:, -self.output_width :].reshape(len(x), heads, 1, -1)
        b, a = np.split(values[self.rates], 2, axis=1)
        alpha = np.exp(read(self.decay) * np.logaddexp(a + read(self.rate_bias), 0))
        alpha, beta = alpha[..., None, None], sigmoid(b)[..., None, None]

        parents = forward.ancestry.parents
        last_child = {parent: row for row, parent in enumerate(parents)}
        states = {-1: np.zeros((heads, self.key_dim, self.value_dim), np.float32)}
        o = np.empty_like(v)
        for row, parent in enumerate(parents):
            state = alpha[row] * (
                states.pop(parent) if last_child[parent] == row else states[parent]
            )
            state += k[row].swapaxes(1, 2) * (beta[row] * (v[row] - k[row] @ state))
            o[row] = q[row] @ state * self.key_dim**-0.5
            if row in last_child:
                states[row] = state
        y = forward.normalise(o, self.norm, self.epsilon).reshape(len(x), -1)
        return y * silu(values[self.gate][:, -self.output_width :])

    def _unit(self, x: Floats) -> Floats:
        """[rows, value heads, 1, key_dim]"""
        x = x.reshape(len(x), self.key_heads, 1, -1)
        unit: Floats = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)
        return unit.repeat(self.value_heads // self.key_heads, axis=1)
