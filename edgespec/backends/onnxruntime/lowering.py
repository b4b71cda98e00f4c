"""A graph's operators as stock ONNX operators. `layout.py` lists the inputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from edgespec.backends.onnxruntime.experts import ExpertLowering
from edgespec.backends.onnxruntime.layout import (
    CACHE,
    DATA_FILE,
    EXPERTS_READ,
    HAS_STATE,
    MOVE_FILE,
    PASS_FILE,
    READ_FILE,
    RESULTS,
    ROWS,
    STATE,
    STREAM,
    TAP,
    TAPPED_PASS_FILE,
    UPDATED,
    WRITE_FILE,
)
from edgespec.backends.onnxruntime.weights import StoredWeights
from edgespec.backends.onnxruntime.writer import ModelWriter, Shape
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import (
    Embed,
    Head,
    Input,
    Linear,
    Norm,
    Operator,
    SparseExperts,
    Tap,
    TreeAttention,
)
from edgespec.bundle.tensors import Tensor, WeightFile, WeightWriter
from edgespec.tree import TOP_K

# The reference halves a row until it is below 2^15, which takes any float32 at most 113 turns.
_CACHE_SCALES = 2.0 ** np.arange(1, 114)
_CACHE_THRESHOLDS = 2.0**14 * _CACHE_SCALES


def lower(graph: Graph, weights: WeightFile, folder: Path) -> None:
    """Writes the models of a pass with their data, and the model of a move if there is a cache."""
    lowering = _Lowering(weights, WeightWriter(folder / DATA_FILE), graph)
    for op in graph.operators:
        lowering.values[op.output] = LOWERINGS[type(op)](lowering, op)
    lowering.count_experts()
    lowering.model.save(folder / PASS_FILE)
    if graph.vocab_size:
        for layer, start in enumerate(graph.layer_starts):
            for stream in graph.operators[start].reads[:1]:
                lowering.expose(stream, f"{STREAM}{layer}")
        lowering.model.save(folder / TAPPED_PASS_FILE)
    if lowering.caches:
        _move_model(lowering.caches).save(folder / MOVE_FILE)
        _read_model(lowering.caches).save(folder / READ_FILE)
        _write_model(lowering.caches).save(folder / WRITE_FILE)


def _move_model(caches: dict[str, tuple[DTypeLike, Shape]]) -> ModelWriter:
    model = ModelWriter()
    sources = model.input("sources", np.int64, ["rows"])
    for name, (dtype, shape) in caches.items():
        moved = model.node("Gather", model.input(name, dtype, shape), sources)
        _write_slots(model, name, dtype, shape, moved)
    return model


def _read_model(caches: dict[str, tuple[DTypeLike, Shape]]) -> ModelWriter:
    model = ModelWriter()
    sources = model.input("sources", np.int64, ["rows"])
    for name, (dtype, shape) in caches.items():
        model.output(ROWS + name, dtype, ["rows", *shape[1:]])
        model.node("Gather", model.input(name, dtype, shape), sources, named=ROWS + name)
    return model


def _write_model(caches: dict[str, tuple[DTypeLike, Shape]]) -> ModelWriter:
    model = ModelWriter()
    for name, (dtype, shape) in caches.items():
        rows = model.input(ROWS + name, dtype, ["rows", *shape[1:]])
        _write_slots(model, name, dtype, shape, rows)
    return model


def _write_slots(model: ModelWriter, cache: str, dtype: DTypeLike, shape: Shape, rows: str) -> str:
    """ScatterND copies nothing else when its input and its output are the same memory."""
    slots = model.input("slots", np.int64, ["rows", 1])
    model.output(UPDATED + cache, dtype, shape)
    before = model.input(cache, dtype, shape)
    return model.node("ScatterND", before, slots, rows, named=UPDATED + cache)


class _Lowering:
    def __init__(self, weights: WeightFile, data: WeightWriter, graph: Graph) -> None:
        self.model = ModelWriter()
        #: For each of the graph's values, its name in the model.
        self.values: dict[str, str] = {}
        self.caches: dict[str, tuple[DTypeLike, Shape]] = {}
        self._weights = StoredWeights(self.model, weights, data)
        self._experts = ExpertLowering(self.model, self._weights, self._rms_norm)
        self._cache_bits = graph.cache_bits
        self._widths = {op.output: op.output_width for op in graph.operators}
        self._read = {name for op in graph.operators for name in op.reads}
        self._exposed: set[str] = set()
        self._rotations: dict[Tensor, tuple[str, str]] = {}

    def embed(self, op: Embed) -> str:
        return self._weights.rows(op.weight, self.model.input("tokens", np.int64, ["rows"]))

    def input(self, op: Input) -> str:
        model = self.model
        state = model.input(STATE + op.output, np.float32, ["rows", op.width])
        otherwise = 0 if op.otherwise is None else self.values[op.otherwise]
        return model.node("Where", model.input(HAS_STATE, np.bool_, ["rows", 1]), state, otherwise)

    def tap(self, op: Tap) -> str:
        return self.expose(op.input, TAP + op.input)

    def expose(self, value: str, name: str) -> str:
        if name not in self._exposed:
            self._exposed.add(name)
            self.model.output(name, np.float32, ["rows", self._widths[value]])
            self.model.node("Identity", self.values[value], named=name)
        return name

    def norm(self, op: Norm) -> str:
        node = self.model.node
        y = node("Mul", self._rms_norm(self.values[op.input], op.gain, op.epsilon), op.scale)
        return y if op.residual is None else node("Add", y, self.values[op.residual])

    def linear(self, op: Linear) -> str:
        node, x = self.model.node, self.values[op.input]
        y = self._weights.product(self._rms_norm(x, op.norm, op.epsilon), op.weight)
        if op.bias is not None:
            y = node("Add", y, self._weights.vector(op.bias))
        if op.swiglu:
            gate, up = self.model.split(y, 1, *[op.weight.outputs // 2] * 2)
            y = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        return y if op.residual is None else node("Add", y, self.values[op.residual])

    def sparse_experts(self, op: SparseExperts) -> str:
        residual = None if op.residual is None else self.values[op.residual]
        return self._experts.add(op, self.values[op.input], residual)

    def tree_attention(self, op: TreeAttention) -> str:
        model, node, x = self.model, self.model.node, self.values[op.input]
        by_head = model.reshape(x, -1, op.heads + 2 * op.kv_heads, op.head_dim)
        queries, keys, values = model.split(by_head, 1, op.heads, op.kv_heads, op.kv_heads)
        queries = self._rotate(op, self._rms_norm(queries, op.query_norm, op.epsilon))
        keys = self._rotate(op, self._rms_norm(keys, op.key_norm, op.epsilon))
        # A share of 0 would not hide a NaN value from other branches, but the mask hides a NaN key.
        values, fault = self._without_faults(values)
        caches = self._store(op, node("Add", keys, fault)), self._store(op, values)
        if op.output not in self._read:
            return ""
        start = self._window_start(op.window) if op.window else model.integers(0)
        keys, values = (self._load(parts, start) for parts in caches)

        # [kv_heads, queries of that head, rows, span]: MatMul broadcasts over the second axis.
        queries = model.reshape(queries, -1, op.kv_heads, op.heads // op.kv_heads, op.head_dim)
        queries = node("Transpose", node("Mul", queries, op.scale), perm=[1, 2, 0, 3])
        scores = node("MatMul", queries, node("Transpose", keys, perm=[1, 2, 3, 0]))
        shares = node("Softmax", self._masked(op, scores, start), axis=-1)
        attended = node("MatMul", shares, node("Transpose", values, perm=[1, 2, 0, 3]))
        attended = node("Transpose", attended, perm=[2, 0, 1, 3])
        return model.reshape(attended, -1, op.heads * op.head_dim)

    def head(self, op: Head) -> str:
        model, node, x = self.model, self.model.node, self.values[op.input]
        logits, ids, best, probabilities = RESULTS
        asked = node("Gather", x, model.input("logit_rows", np.int64, ["asked"]))
        product = self._weights.product(self._rms_norm(asked, op.norm, op.epsilon), op.weight)
        node("Identity", product, named=logits)
        # TopK is not defined for NaN.
        finite, fault = self._without_faults(product)
        model.node_with_outputs("TopK", [finite, model.integers(TOP_K)], [best, ids])
        shares = node("GatherElements", node("Softmax", finite, axis=1), ids, axis=1)
        node("Add", shares, node("ReduceSum", fault, model.integers(1)), named=probabilities)
        model.output(logits, np.float32, ["asked", op.weight.outputs])
        for name, dtype in ((ids, np.int64), (best, np.float32), (probabilities, np.float32)):
            model.output(name, dtype, ["asked", TOP_K])
        return logits

    def count_experts(self) -> None:
        model = self.model
        counts = [model.reshape(count, 1) for count in self._experts.counts]
        model.node("Concat", model.integers(0), *counts, axis=0, named=EXPERTS_READ)
        model.output(EXPERTS_READ, np.int64, [1 + len(counts)])

    def _window_start(self, window: int) -> str:
        """The first slot that any row sees. Those before the rows' own hold their positions."""
        model = self.model
        least = model.input("least_position", np.int64, [1])
        return model.node(
            "Max", model.node("Sub", least, model.integers(window - 1)), model.integers(0)
        )

    def _masked(self, op: TreeAttention, scores: str, start: str) -> str:
        model, node = self.model, self.model.node
        span = model.input("span", np.int64, [1])
        if op.window:
            own = model.reshape(model.input("positions", np.float32, ["rows"]), -1, 1)
            others = node("Slice", model.input("slot_positions", np.float32, ["used"]), start, span)
            is_recent = node("Less", node("Sub", own, others), op.window)
            scores = node("Where", is_recent, scores, -np.inf)
        if op.bidirectional:
            return scores
        visible = model.input("visible", np.bool_, ["rows", "used"])
        if op.window:
            visible = node("Slice", visible, start, span, model.integers(1))
        return node("Where", visible, scores, -np.inf)

    def _rms_norm(self, x: str, gain: Tensor | None, epsilon: float) -> str:
        if gain is None:
            return x
        node = self.model.node
        mean_square = node("ReduceMean", node("Mul", x, x), axes=[-1])
        normalised = node("Div", x, node("Sqrt", node("Add", mean_square, epsilon)))
        return node("Mul", normalised, self._weights.vector(gain))

    def _rotate(self, op: TreeAttention, vectors: str) -> str:
        model, node = self.model, self.model.node
        if op.frequencies not in self._rotations:
            positions = model.reshape(model.input("positions", np.float32, ["rows"]), -1, 1, 1)
            angles = node("Mul", positions, self._weights.vector(op.frequencies))
            self._rotations[op.frequencies] = node("Cos", angles), node("Sin", angles)
        cos, sin = self._rotations[op.frequencies]
        a, b = model.split(vectors, 2, *[op.head_dim // 2] * 2)
        first = node("Sub", node("Mul", a, cos), node("Mul", b, sin))
        second = node("Add", node("Mul", b, cos), node("Mul", a, sin))
        return node("Concat", first, second, axis=2)

    def _without_faults(self, x: str) -> tuple[str, str]:
        """x with 0 for what is not finite, and a tensor that is NaN there and 0 elsewhere."""
        node = self.model.node
        fault = node("Sub", x, x)
        return node("Where", node("Equal", fault, 0), x, 0), fault

    def _store(self, op: TreeAttention, rows: str) -> list[str]:
        """Returns the updated cache, and that of its scales if it has one."""
        model, node = self.model, self.model.node
        shape = (op.kv_heads, 1, op.head_dim)
        rows = model.reshape(rows, -1, *shape)
        if self._cache_bits == 32:
            return [self._new_cache(rows, np.float32, shape)]
        largest = node("ReduceMax", node("Abs", rows), axes=[-1])
        reached = node("GreaterOrEqual", largest, model.constant(_CACHE_THRESHOLDS))
        candidates = node("Where", reached, model.constant(_CACHE_SCALES), 1)
        scales = node("ReduceMax", candidates, axes=[-1])
        rounded = model.cast(node("Div", rows, scales), np.float16)
        stored = self._new_cache(rounded, np.float16, shape)
        return [stored, self._new_cache(scales, np.float32, (op.kv_heads, 1, 1))]

    def _load(self, parts: list[str], start: str) -> str:
        """The slots in use from `start` on, as [slots, kv_heads, 1, head_dim]."""
        model, span = self.model, self.model.input("span", np.int64, [1])
        stored, *scales = (model.node("Slice", part, start, span) for part in parts)
        return model.node("Mul", model.cast(stored), *scales) if scales else stored

    def _new_cache(self, rows: str, dtype: DTypeLike, slot_shape: Shape) -> str:
        model, name = self.model, f"{CACHE}{len(self.caches)}"
        self.caches[name] = dtype, ["capacity", *slot_shape]
        return _write_slots(model, name, *self.caches[name], rows)


LOWERINGS: dict[type[Operator], Callable[[_Lowering, Any], str]] = {
    Embed: _Lowering.embed,
    Input: _Lowering.input,
    Norm: _Lowering.norm,
    Tap: _Lowering.tap,
    Linear: _Lowering.linear,
    TreeAttention: _Lowering.tree_attention,
    SparseExperts: _Lowering.sparse_experts,
    Head: _Lowering.head,
}
