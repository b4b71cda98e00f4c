"""The definition of each operator, in NumPy. Every backend is compared with this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.operators import (
    Embed,
    Graph,
    Head,
    Linear,
    SparseExperts,
    TreeAttention,
    values_read_by,
)
from edgespec.bundle.tensors import Floats, Matrix, WeightFile

_OUTPUTS_AT_A_TIME = 4096


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    normalised: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
    return normalised


def silu(x: Floats) -> Floats:
    activated: Floats = x / (1 + np.exp(np.minimum(-x, 80)))
    return activated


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
        y = silu(gate) * up
    return y if residual is None else y + residual


def route(
    op: SparseExperts, weights: WeightFile, logits: Floats
) -> tuple[NDArray[np.bool_], Floats]:
    """Which experts each row chooses, and its gates. A tie goes to the lower expert."""
    if op.top_k:
        chosen = np.argsort(-logits, axis=1, kind="stable").argsort(axis=1) < op.top_k
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        total = (shares * chosen if op.normalise_gates else shares).sum(axis=1, keepdims=True)
        gates = shares * chosen / total
    else:
        chosen, gates = logits > 0, np.maximum(logits, 0)
        if op.normalise_gates:
            gates = rms_norm(gates, np.ones(op.experts, np.float32), op.epsilon)
    return chosen, gates if op.gate_scales is None else gates * weights.read(op.gate_scales)


Router = Callable[[SparseExperts, WeightFile, Floats], tuple[NDArray[np.bool_], Floats]]


def sparse_experts(
    op: SparseExperts,
    weights: WeightFile,
    x: Floats,
    residual: Floats | None,
    multiply: Product = product,
    router: Router = route,
) -> Floats:
    if op.norm is not None:
        x = rms_norm(x, weights.read(op.norm), op.epsilon)
    logits, inner = product(x, op.router, weights), op.down.inputs
    chosen, gates = router(op, weights, logits[:, : op.experts])
    y = np.zeros_like(x) if residual is None else residual.copy()
    for expert in np.flatnonzero(chosen.any(axis=0)):
        rows, (up, down) = chosen[:, expert], op.expert(int(expert))
        projected = multiply(x[rows], up, weights)
        z = projected[:, :inner] - (logits[rows, -1:] if op.subtracts_mean else np.float32(0))
        if op.activation_norm is not None:
            z = rms_norm(z, weights.read(op.activation_norm), op.epsilon)
        activated = silu(z) * projected[:, inner:] if op.is_gated else silu(z)
        y[rows] += multiply(activated * gates[rows, expert][:, None], down, weights)
    return y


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
    router: Router = route,
) -> Floats:
    """The logits of every row. There is no cache: a context is the chain above a tree."""
    values = run_operators(graph, weights, tokens, parents, multiply, router)
    return next(value for name, value in values if name is None)


def run_operators(
    graph: Graph,
    weights: WeightFile,
    tokens: Sequence[int],
    parents: Sequence[int] | None = None,
    multiply: Product = product,
    router: Router = route,
) -> Iterator[tuple[str | None, Floats]]:
    """Each operator's output, with its name. The logits have none."""
    ancestry = Ancestry.of(range(-1, len(tokens) - 1) if parents is None else parents)
    last_reader = {name: op for op in graph.operators for name in values_read_by(op)}
    values: dict[str, Floats] = {}
    for op in graph.operators:
        if isinstance(op, Embed):
            y = embed(op, weights, tokens)
        elif isinstance(op, Linear):
            y = linear(op, weights, values[op.input], values.get(op.residual or ""), multiply)
        elif isinstance(op, SparseExperts):
            residual = values.get(op.residual or "")
            y = sparse_experts(op, weights, values[op.input], residual, multiply, router)
        elif isinstance(op, TreeAttention):
            y = tree_attention(op, weights, values[op.input], ancestry, graph.cache_bits)
        else:
            yield None, head(op, weights, values[op.input], multiply)
            return
        values = {name: x for name, x in values.items() if last_reader.get(name, op) is not op}
        values[op.output] = y
        yield op.output, y
