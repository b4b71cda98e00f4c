"""A graph's operators as stock ONNX operators. `layout.py` lists the inputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from edgespec.backends.onnxruntime.attention import AttentionLowering
from edgespec.backends.onnxruntime.experts import ExpertLowering
from edgespec.backends.onnxruntime.functions import Functions
from edgespec.backends.onnxruntime.layout import (
    ADVANCE_FILE,
    DATA_FILE,
    EXPERTS_READ,
    HAS_STATE,
    MOVE_FILE,
    PASS_FILE,
    READ_FILE,
    RESULTS,
    STATE,
    STREAM,
    TAP,
    TAPPED_PASS_FILE,
    WRITE_FILE,
)
from edgespec.backends.onnxruntime.recurrence import RecurrenceLowering
from edgespec.backends.onnxruntime.weights import StoredWeights
from edgespec.backends.onnxruntime.writer import ModelWriter
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import (
    Activation,
    Embed,
    Gate,
    Head,
    Input,
    Linear,
    Norm,
    Operator,
    SharedAttention,
    SparseExperts,
    Tap,
    TreeAttention,
    TreeConvolution,
    TreeDeltaNet,
)
from edgespec.bundle.tensors import WeightFile, WeightWriter
from edgespec.tree import TOP_K


def lower(graph: Graph, weights: WeightFile, folder: Path) -> None:
    """Writes the models of a pass with their data, and those that change its caches and states."""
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
    if lowering.attention.caches:
        lowering.attention.move_model().save(folder / MOVE_FILE)
        lowering.attention.read_model().save(folder / READ_FILE)
        lowering.attention.write_model().save(folder / WRITE_FILE)
    if graph.is_recurrent:
        lowering.recurrence.advance_model.save(folder / ADVANCE_FILE)


class _Lowering:
    def __init__(self, weights: WeightFile, data: WeightWriter, graph: Graph) -> None:
        self.model = ModelWriter()
        #: For each of the graph's values, its name in the model.
        self.values: dict[str, str] = {}
        self._weights = StoredWeights(self.model, weights, data)
        self._functions = Functions(self.model, self._weights)
        self._rms_norm = self._functions.rms_norm
        self._experts = ExpertLowering(self._functions)
        self.attention = AttentionLowering(self._functions, graph.cache_bits)
        self.recurrence = RecurrenceLowering(self._functions)
        self._widths = {op.output: op.output_width for op in graph.operators}
        self._read = {name for op in graph.operators for name in op.reads}
        self._exposed: set[str] = set()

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
        model, node = self.model, self.model.node
        groups = model.reshape(self.values[op.input], 0, op.groups, -1)
        y = model.reshape(self._rms_norm(groups, op.gain, op.epsilon), 0, -1)
        y = node("Mul", y, op.scale)
        if op.residual is None:
            return y
        return node("Add", y, node("Mul", self.values[op.residual], op.residual_scale))

    def gate(self, op: Gate) -> str:
        node, functions, gate = self.model.node, self._functions, self.values[op.gate]
        is_gelu = op.activation == Activation.GELU
        x = functions.columns(self.values[op.input], op.column, op.column + op.width)
        y = node("Mul", functions.gelu(gate) if is_gelu else node("Sigmoid", gate), x)
        return y if op.residual is None else node("Add", y, self.values[op.residual])

    def linear(self, op: Linear) -> str:
        node, x = self.model.node, self.values[op.input]
        y = self._weights.product(self._rms_norm(x, op.norm, op.epsilon), op.weight)
        if op.bias is not None:
            y = node("Add", y, self._weights.vector(op.bias))
        if op.swiglu:
            gate, up = self.model.split(y, 1, *[op.weight.outputs // 2] * 2)
            activate = self._functions.gelu if op.gelu else self._functions.silu
            y = node("Mul", activate(gate), up)
        return y if op.residual is None else node("Add", y, self.values[op.residual])

    def sparse_experts(self, op: SparseExperts) -> str:
        residual = None if op.residual is None else self.values[op.residual]
        return self._experts.add(op, self.values[op.input], residual)

    def tree_attention(self, op: TreeAttention) -> str:
        shifts = None if op.shifts is None else self.values[op.shifts]
        return self.attention.add(
            op, self.values[op.input], shifts, is_read=op.output in self._read
        )

    def shared_attention(self, op: SharedAttention) -> str:
        return self.attention.add_shared(op, self.values[op.input])

    def tree_convolution(self, op: TreeConvolution) -> str:
        return self.recurrence.add_convolution(op, self.values[op.input])

    def tree_delta_net(self, op: TreeDeltaNet) -> str:
        width = self._widths[op.gate]
        z = self._functions.columns(self.values[op.gate], width - op.output_width, width)
        return self.recurrence.add_delta_net(op, self.values[op.input], z, self.values[op.rates])

    def head(self, op: Head) -> str:
        model, node, x = self.model, self.model.node, self.values[op.input]
        logits, ids, best, probabilities = RESULTS
        asked = node("Gather", x, model.input("logit_rows", np.int64, ["asked"]))
        product = self._weights.product(self._rms_norm(asked, op.norm, op.epsilon), op.weight)
        if op.soft_cap:
            capped = node("Mul", node("Tanh", node("Div", product, op.soft_cap)), op.soft_cap)
            # An infinite logit is still a fault.
            product = node("Add", capped, node("Sub", product, product))
        node("Identity", product, named=logits)
        # TopK is not defined for NaN.
        finite, fault = self._functions.without_faults(product)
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


LOWERINGS: dict[type[Operator], Callable[[_Lowering, Any], str]] = {
    Embed: _Lowering.embed,
    Input: _Lowering.input,
    Norm: _Lowering.norm,
    Gate: _Lowering.gate,
    Tap: _Lowering.tap,
    Linear: _Lowering.linear,
    TreeAttention: _Lowering.tree_attention,
    SharedAttention: _Lowering.shared_attention,
    TreeConvolution: _Lowering.tree_convolution,
    TreeDeltaNet: _Lowering.tree_delta_net,
    SparseExperts: _Lowering.sparse_experts,
    Head: _Lowering.head,
}
