"""The definition of each operator, in NumPy. Every backend is compared with this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.operators import Embed, Graph, Head, Linear, TreeAttention, values_read_by
from edgespec.bundle.tensors import Floats, Matrix, WeightFile

_OUTPUTS_AT_A_TIME = 4096


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    normalised: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
    return normalised


def product(x: Floats, matrix: Matrix, weights: WeightFile) -> Floats:
    starts = range(0, matrix.outputs, _OUTPUTS_AT_A_TIME)
    return np.hstack([x @ weights.dequantise(matrix, s, s + _OUTPUTS_AT_A_TIME).T for s in starts])


Product = Callable[[Floats, Matrix, WeightFile], Floats]


def embed(op: Embed, weights: WeightFile, tokens: Sequence[int]) -> Floats:
    return np.vstack([weights.dequantise(op.weight, token, token + 1) for token in tokens])


def linear(
    op: Linear, weights: WeightFile, x: Floats, residual: Floats | None, multiply: Product = product
) -> Floats:
    if op.norm is not None:
        x = rms_norm(x, weights.read(op.norm), op.epsilon)
    y = multiply(x, op.weight, weights)
    if op.bias is not None:
        y = y + weights.read(op.bias)
    if op.swiglu:
        gate, up = np.split(y, 2, axis=1)
        y = gate / (1 + np.exp(np.minimum(-gate, 80))) * up
    return y if residual is None else y + residual


def head(op: Head, weights: WeightFile, x: Floats, multiply: Product = product) -> Floats:
    return multiply(rms_norm(x, weights.read(op.norm), op.epsilon), op.weight, weights)


def round_for_cache(x: Floats, bits: int) -> Floats:
    """A row that would overflow fp16 is scaled by a power of two while it is rounded."""
    if bits == 32:
        return x
    _, exponent = np.frexp(np.abs(x).max(axis=-1, keepdims=True))
    scale = np.exp2(np.maximum(exponent - 15, 0)).astype(np.float32)
    rounded: Floats = (x / scale).astype(np.float16).astype(np.float32) * scale
    return rounded


@dataclass(frozen=True)
class Ancestry:
    """visible[i, j] says that row j is row i or one of its ancestors."""

    visible: NDArray[np.bool_]

    @staticmethod
    def of(parents: Sequence[int]) -> "Ancestry":
        visible = np.eye(len(parents), dtype=np.bool_)
        for row, parent in enumerate(parents):
            if parent >= 0:
                visible[row] |= visible[parent]
        return Ancestry(visible)

    @property
    def positions(self) -> Floats:
        positions: Floats = (self.visible.sum(axis=1) - 1).astype(np.float32)
        return positions


def tree_attention(
    op: TreeAttention, weights: WeightFile, x: Floats, ancestry: Ancestry, cache_bits: int
) -> Floats:
    by_head = x.reshape(len(x), -1, op.head_dim).transpose(1, 0, 2)
    queries, keys, values = np.split(by_head, [op.heads, op.heads + op.kv_heads])
    if op.query_norm is not None:
        queries = rms_norm(queries, weights.read(op.query_norm), op.epsilon)
    if op.key_norm is not None:
        keys = rms_norm(keys, weights.read(op.key_norm), op.epsilon)

    angles = ancestry.positions[:, None] * weights.read(op.frequencies)
    cos, sin = np.cos(angles), np.sin(angles)

    def rotate(vectors: Floats) -> Floats:
        a, b = np.split(vectors, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    group = op.heads // op.kv_heads
    keys = round_for_cache(rotate(keys), cache_bits).repeat(group, axis=0)
    values = round_for_cache(values, cache_bits).repeat(group, axis=0)
    scores = np.where(ancestry.visible, rotate(queries) @ keys.swapaxes(1, 2) * op.scale, -np.inf)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    attended: Floats = shares @ values / shares.sum(axis=-1, keepdims=True)
    return attended.transpose(1, 0, 2).reshape(len(x), -1)


def run_graph(
    graph: Graph,
    weights: WeightFile,
    tokens: Sequence[int],
    parents: Sequence[int] | None = None,
    multiply: Product = product,
) -> Floats:
    """The logits of every row. There is no cache: a context is the chain above a tree."""
    ancestry = Ancestry.of(range(-1, len(tokens) - 1) if parents is None else parents)
    last_reader = {name: op for op in graph.operators for name in values_read_by(op)}
    values: dict[str, Floats] = {}
    for op in graph.operators:
        if isinstance(op, Embed):
            y = embed(op, weights, tokens)
        elif isinstance(op, Linear):
            y = linear(
                op,
                weights,
                values[op.input],
                values[op.residual] if op.residual else None,
                multiply,
            )
        elif isinstance(op, TreeAttention):
            y = tree_attention(op, weights, values[op.input], ancestry, graph.cache_bits)
        else:
            return head(op, weights, values[op.input], multiply)
        values = {name: x for name, x in values.items() if last_reader.get(name, op) is not op}
        values[op.output] = y
    raise ValueError("the graph has no Head")
