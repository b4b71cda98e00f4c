"""Graphs with random weights, built straight from the operators, and random trees."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Builder
from edgespec.bundle import reference
from edgespec.bundle.graph import Graph, check_graph
from edgespec.bundle.ops import Embed, Head, Linear, Norm, Operator, SparseExperts, TreeAttention
from edgespec.bundle.ops.forward import Product, product, rms_norm
from edgespec.bundle.tensors import (
    USUAL_GROUP_SIZES,
    Floats,
    Matrix,
    Tensor,
    WeightFile,
    WeightWriter,
    gate_and_up_group_size,
)
from edgespec.selftest.random_routing import shift_router
from edgespec.tree import Tree

_EPSILON = 1e-5
_SAMPLED_TOKENS = 48
# The standard deviations of uniform bytes and nibbles.
_BYTE_SPREAD, _NIBBLE_SPREAD = 74, 4.6


@dataclass(frozen=True)
class ExpertShape:
    """DECO's kind of layer, or with `top_k` a mixture of SwiGLU experts."""

    experts: int
    width: int
    top_k: int = 0
    shared_width: int = 0


class RandomModel:
    """Grows from its Embed, an operator at a time. Every value has a spread of about 1."""

    graph: Graph

    def __init__(
        self,
        folder: Path,
        bits: int,
        group_size: int,
        hidden: int,
        vocab_size: int,
        table_bits: int | None = None,
    ) -> None:
        self.bits, self.group_size = bits, group_size
        self.hidden, self.vocab_size = hidden, vocab_size
        self.random = np.random.default_rng(bits + group_size)
        self.writer = WeightWriter(folder / "weights.bin")
        self.weights = WeightFile(self.writer.path)
        self.table = self.matrix(vocab_size, hidden, spread=1, bits=table_bits)
        self.operators: list[Operator] = [Embed("x0", self.table)]

    @property
    def newest(self) -> str:
        """The name of the last value."""
        return next(op.output for op in reversed(self.operators) if op.output)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return self.writer.write(f"at{self.writer.path.stat().st_size}", array)

    def vector(self, length: int, mean: float = 1.0) -> Tensor:
        return self.tensor(self.random.normal(mean, 0.3, length).astype(np.float32))

    def matrix(
        self,
        outputs: int,
        inputs: int,
        spread: float | None = None,
        bits: int | None = None,
        group_size: int | None = None,
    ) -> Matrix:
        """With other `bits` than the model's, groups have 32 inputs, as in an exported table."""
        spread, bits = spread or inputs**-0.5, bits or self.bits
        group_size = group_size or (self.group_size if bits == self.bits else 32)
        groups = -(-inputs // group_size)
        if bits > 8:
            floats = self.random.random((outputs, groups * group_size), np.float32)
            floats -= np.float32(0.5)
            floats *= np.float32(spread * 12**0.5)
            floats[:, inputs:] = 0
            return Matrix(bits, group_size, inputs, self.tensor(floats.astype(f"float{bits}")))

        words = (outputs, groups * group_size * bits // 64)
        values = self.random.integers(2**64, size=words, dtype=np.uint64).view(np.int8)
        values[:, -(-inputs * bits // 8) :] = 0
        sizes = (0.5 + self.random.random((outputs, groups), np.float32)) * np.float32(spread)
        if bits == 8:
            per_group = [sizes / _BYTE_SPREAD]
        else:
            per_group = [
                sizes / _NIBBLE_SPREAD,
                -sizes * self.random.uniform(1.4, 1.8, sizes.shape),
            ]
        arrays: list[NDArray[Any]] = [values.view(np.int32) if bits == 4 else values]
        arrays += [array.astype(np.float16) for array in per_group]
        return Matrix(bits, group_size, inputs, *map(self.tensor, arrays))

    def add_linear(
        self,
        outputs: int,
        *,
        expands: bool,
        swiglu: bool = False,
        residual: str | None = None,
        spread: float | None = None,
    ) -> "RandomModel":
        """One that `expands` the residual stream has a norm and a bias."""
        inputs = self.operators[-1].output_width
        group_size = max(self.group_size, gate_and_up_group_size(self.bits, inputs))
        is_coarse = swiglu and group_size > USUAL_GROUP_SIZES[self.bits]
        matrix = self.matrix(outputs, inputs, spread, group_size=group_size if is_coarse else None)
        norm, bias = (self.vector(inputs), self.vector(outputs, 0)) if expands else (None, None)
        source, output = self.newest, f"x{len(self.operators)}"
        self.operators.append(
            Linear(source, output, matrix, norm, _EPSILON, bias, swiglu, residual)
        )
        return self

    def add_norm(
        self, *, has_gain: bool = True, scale: float = 1.0, residual: str | None = None
    ) -> "RandomModel":
        width, output = self.operators[-1].output_width, f"x{len(self.operators)}"
        gain = self.vector(width) if has_gain else None
        self.operators.append(Norm(self.newest, output, width, gain, _EPSILON, scale, residual))
        return self

    def add_tree_attention(
        self, heads: int, kv_heads: int, head_dim: int, qk_norm: bool, **options: Any
    ) -> "RandomModel":
        frequencies = self.tensor(np.geomspace(1, 1e-3, head_dim // 2).astype(np.float32))
        query_norm, key_norm = (self.vector(head_dim) if qk_norm else None for _ in "qk")
        self.operators.append(
            TreeAttention(
                self.newest,
                f"x{len(self.operators)}",
                heads,
                kv_heads,
                head_dim,
                head_dim**-0.5,
                frequencies,
                query_norm,
                key_norm,
                _EPSILON,
                **options,
            )
        )
        return self

    def add_mlp(self, inner: int) -> "RandomModel":
        stream = self.newest
        self.add_linear(2 * inner, expands=True, swiglu=True)
        return self.add_linear(self.hidden, expands=False, residual=stream)

    def add_attention(
        self, heads: int, kv_heads: int, head_dim: int, qk_norm: bool, spread: float | None = None
    ) -> "RandomModel":
        stream = self.newest
        self.add_linear((heads + 2 * kv_heads) * head_dim, expands=True, spread=spread)
        self.add_tree_attention(heads, kv_heads, head_dim, qk_norm)
        return self.add_linear(self.hidden, expands=False, residual=stream)

    def add_experts(self, shape: ExpertShape, share: float = 0.2) -> "RandomModel":
        """Without `top_k`, about `share` of the experts are active for random tokens."""
        stream, hidden, experts = self.newest, self.hidden, shape.experts
        if shape.shared_width:
            self.add_mlp(shape.shared_width)
        norm, is_deco = self.vector(hidden), not shape.top_k
        up = self.matrix(experts * shape.width * (1 if is_deco else 2), hidden)
        router = self.random.normal(0, hidden**-0.5, (experts, hidden)).astype(np.float32)
        if is_deco:
            inputs = rms_norm(self._sample(stream), self.weights.read(norm), _EPSILON)
            mean = self.weights.dequantise(up).mean(axis=0)
            router = np.vstack([shift_router(router, inputs, share), mean])
        self.operators.append(
            SparseExperts(
                stream,
                f"x{len(self.operators)}",
                experts,
                self.float_matrix(router),
                up,
                self.matrix(experts * hidden, shape.width),
                shape.top_k,
                normalise_gates=not is_deco,
                # Some are negative.
                gate_scales=self.vector(experts, mean=0.3) if is_deco else None,
                activation_norm=self.vector(shape.width) if is_deco else None,
                norm=norm,
                epsilon=_EPSILON,
                residual=self.newest,
            )
        )
        return self

    def float_matrix(self, rows: Floats) -> Matrix:
        padded = np.pad(rows.astype(np.float32), [(0, 0), (0, -rows.shape[1] % 32)])
        return Matrix(32, 32, rows.shape[1], self.tensor(padded))

    def add_shared_direction(self) -> "RandomModel":
        """Trained models' hidden states share one, and ReLU routing needs it to be sparse."""
        identity, output = (
            self.float_matrix(np.eye(self.hidden, dtype=np.float32)),
            len(self.operators),
        )
        direction = self.tensor(self.random.normal(0, 1, self.hidden).astype(np.float32))
        self.operators.append(Linear(self.newest, f"x{output}", identity, bias=direction))
        return self

    def _sample(self, name: str) -> Floats:
        """A value of the graph so far, for random tokens."""
        tokens = self.random.integers(self.vocab_size, size=_SAMPLED_TOKENS).tolist()
        graph = Graph(tuple(self.operators), cache_bits=32)
        values = reference.run_operators(graph, self.weights, tokens)
        return next(value for output, value in values if output == name)

    def finish(self, head: Matrix | None = None) -> "RandomModel":
        width = self.operators[-1].output_width
        head = head or self.matrix(self.vocab_size, width)
        last = Head(self.newest, head, self.vector(width), _EPSILON)
        self.graph = Graph((*self.operators, last), 32 if self.bits == 32 else 16)
        check_graph(self.graph)
        return self

    def open(self, builder: Builder, context: int) -> Backend:
        """Builds beside the weights, outside the cache."""
        folder = self.writer.path.with_name(f"build-{builder.target}")
        folder.mkdir(exist_ok=True)
        builder.require_operators(self.graph)
        builder.require_memory(self.graph, self.writer.path.stat().st_size, context)
        builder.require_tools()
        builder.write(self.graph, folder)
        builder.pack(self.graph, self.weights, folder)
        builder.forget_pages(self.weights)
        return builder.open(BuildFiles.of(folder), context)

    def reference(self, context: list[int], tree: Tree, multiply: Product = product) -> Floats:
        """The logits of the tree's rows."""
        parents = [*range(-1, len(context) - 1), *(len(context) + p for p in tree.parents)]
        tokens = [*context, *tree.tokens]
        return reference.run_graph(self.graph, self.weights, tokens, parents, multiply)[
            len(context) :
        ]


def random_tree(random: np.random.Generator, rows: int, vocab_size: int) -> Tree:
    """From bushy to nearly a chain."""
    reach = int(random.choice([2, 4, 64]))
    parents = [-1, *(int(random.integers(max(0, row - reach), row)) for row in range(1, rows))]
    return Tree(random.integers(vocab_size, size=rows).tolist(), parents)


def all_logits(backend: Backend, tree: Tree) -> Floats:
    backend.verify(tree)
    return np.stack([backend.logits(row) for row in range(len(tree))])


def relative_error(actual: Floats, expected: Floats) -> float:
    """Of the worst row. NaN if any value is."""
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(errors.max())
