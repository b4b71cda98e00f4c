"""Graphs with random weights, built straight from the operators, and random trees."""

import collections
import functools
from collections.abc import Callable, Hashable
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
    Weight,
    WeightFile,
    WeightWriter,
    gate_and_up_group_size,
)
from edgespec.selftest.random_routing import shift_router
from edgespec.tree import Tree

EPSILON = 1e-5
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
    gelu: bool = False


class RandomModel:
    """Grows from its Embed, an operator at a time. Every value has a spread of about 1."""

    graph: Graph
    #: Whether it takes its earlier matrices in turn, where any have the size, and makes no more.
    repeats = False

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
        self._frequencies: dict[int, Tensor] = {}
        self._made: dict[Hashable, collections.deque[Any]] = collections.defaultdict(
            collections.deque
        )
        self.table = self.matrix(vocab_size, hidden, spread=1, bits=table_bits)
        self.operators: list[Operator] = [Embed("x0", self.table)]

    @property
    def newest(self) -> str:
        """The name of the last value."""
        return next(op.output for op in reversed(self.operators) if op.output)

    @property
    def next_name(self) -> str:
        return f"x{len(self.operators)}"

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return self.writer.write(f"at{self.writer.path.stat().st_size}", array)

    def vector(self, length: int, mean: float = 1.0) -> Tensor:
        return self.tensor(self.random.normal(mean, 0.3, length).astype(np.float32))

    def frequencies(self, head_dim: int) -> Tensor:
        """Layers share theirs, as in an exported model."""
        if head_dim not in self._frequencies:
            table = np.geomspace(1, 1e-3, head_dim // 2).astype(np.float32)
            self._frequencies[head_dim] = self.tensor(table)
        return self._frequencies[head_dim]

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
        sizes = outputs, inputs, spread, bits, group_size
        return self._repeated(sizes, functools.partial(self._new_matrix, *sizes))

    def _repeated(self, key: Hashable, make: Callable[[], Weight]) -> Weight:
        made = self._made[key]
        weight: Weight = made.popleft() if self.repeats and made else make()
        made.append(weight)
        return weight

    def _new_matrix(
        self, outputs: int, inputs: int, spread: float, bits: int, group_size: int
    ) -> Matrix:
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
        gelu: bool = False,
        source: str | None = None,
        bits: int | None = None,
    ) -> "RandomModel":
        """One that `expands` the residual stream has a norm and a bias."""
        source = source or self.newest
        inputs = next(op.output_width for op in self.operators if op.output == source)
        group_size = max(self.group_size, gate_and_up_group_size(self.bits, inputs))
        is_coarse = swiglu and group_size > USUAL_GROUP_SIZES[self.bits]
        matrix = self.matrix(outputs, inputs, spread, bits, group_size if is_coarse else None)
        norm, bias = (self.vector(inputs), self.vector(outputs, 0)) if expands else (None, None)
        self.operators.append(
            Linear(source, self.next_name, matrix, norm, EPSILON, bias, swiglu, residual, gelu)
        )
        return self

    def add_norm(
        self,
        *,
        has_gain: bool = True,
        scale: float = 1.0,
        residual: str | None = None,
        groups: int = 1,
        residual_scale: float = 1.0,
    ) -> "RandomModel":
        width = self.operators[-1].output_width
        gain = self.vector(width // groups) if has_gain else None
        options = gain, EPSILON, scale, residual, groups, residual_scale
        self.operators.append(Norm(self.newest, self.next_name, width, *options))
        return self

    def add_tree_attention(
        self, heads: int, kv_heads: int, head_dim: int, qk_norm: bool, **options: Any
    ) -> "RandomModel":
        frequencies = self.frequencies(head_dim)
        query_norm, key_norm = (self.vector(head_dim) if qk_norm else None for _ in "qk")
        self.operators.append(
            TreeAttention(
                self.newest,
                self.next_name,
                heads,
                kv_heads,
                head_dim,
                head_dim**-0.5,
                frequencies,
                query_norm,
                key_norm,
                EPSILON,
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
        norm = self._repeated(("norm", shape), lambda: self.vector(hidden))
        is_deco = not shape.top_k
        up = self.matrix(experts * shape.width * (1 if is_deco else 2), hidden)

        def make_router() -> Matrix:
            router = self.random.normal(0, hidden**-0.5, (experts, hidden)).astype(np.float32)
            if is_deco:
                inputs = rms_norm(self._sample(stream), self.weights.read(norm), EPSILON)
                mean = self.weights.dequantise(up).mean(axis=0)
                router = np.vstack([shift_router(router, inputs, share), mean])
            return self.float_matrix(router)

        self.operators.append(
            SparseExperts(
                stream,
                self.next_name,
                experts,
                self._repeated(shape, make_router),
                up,
                self.matrix(experts * hidden, shape.width),
                shape.top_k,
                normalise_gates=not is_deco,
                # Some are negative.
                gate_scales=self.vector(experts, mean=0.3) if is_deco else None,
                activation_norm=self.vector(shape.width) if is_deco else None,
                norm=norm,
                epsilon=EPSILON,
                residual=self.newest,
                gelu=shape.gelu,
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

    def finish(self, head: Matrix | None = None, soft_cap: float = 0.0) -> "RandomModel":
        width = self.operators[-1].output_width
        head = head or self.matrix(self.vocab_size, width)
        last = Head(self.newest, head, self.vector(width), EPSILON, soft_cap)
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
