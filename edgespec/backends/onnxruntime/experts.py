"""SparseExperts as stock operators: a loop over the experts that any row chose."""

import numpy as np

from edgespec.backends.onnxruntime.functions import Functions
from edgespec.bundle.ops import SparseExperts


class ExpertLowering:
    def __init__(self, functions: Functions) -> None:
        self._model, self._weights, self._functions = functions.model, functions.weights, functions
        self._rms_norm = functions.rms_norm
        #: The number of experts that each operator so far reads.
        self.counts: list[str] = []

    def add(self, op: SparseExperts, x: str, residual: str | None) -> str:
        model, node = self._model, self._model.node
        x = self._rms_norm(x, op.norm, op.epsilon)
        logits, mean = self._weights.product(x, op.router), None
        if op.subtracts_mean:
            logits, mean = model.split(logits, 1, op.experts, 1)
        chosen, gates = self._route(op, logits)
        wanted = node("Add", chosen, model.input("dense_experts", np.float32, [1]))
        union = model.reshape(node("NonZero", node("ReduceMax", wanted, axes=[0], keepdims=0)), -1)
        self.counts.append(node("Size", union))

        def add_expert(turn: str, total: str) -> str:
            expert = model.reshape(node("Gather", union, turn), 1)
            return node("Add", total, self._expert(op, expert, x, mean, gates))

        return model.loop(self.counts[-1], residual or node("Sub", x, x), add_expert)

    def _route(self, op: SparseExperts, logits: str) -> tuple[str, str]:
        """1 where a row chose an expert and 0 elsewhere, and the gates."""
        model, node = self._model, self._model.node
        if op.top_k:
            best, indices = f"{logits}.best", f"{logits}.indices"
            model.node_with_outputs("TopK", [logits, model.integers(op.top_k)], [best, indices])
            hits = node(
                "Equal", model.reshape(indices, 0, 0, 1), model.integers(*range(op.experts))
            )
            chosen = node("ReduceMax", model.cast(hits), axes=[1], keepdims=0)
            gates = node("Mul", node("Softmax", logits, axis=1), chosen)
            if op.normalise_gates:
                gates = node("Div", gates, node("ReduceSum", gates, model.integers(1)))
        else:
            chosen, gates = model.cast(node("Greater", logits, 0)), node("Relu", logits)
            if op.normalise_gates:
                mean_square = node("ReduceMean", node("Mul", gates, gates), axes=[1])
                gates = node("Div", gates, node("Sqrt", node("Add", mean_square, op.epsilon)))
        if op.gate_scales is not None:
            gates = node("Mul", gates, self._weights.vector(op.gate_scales))
        return chosen, gates

    def _expert(self, op: SparseExperts, expert: str, x: str, mean: str | None, gates: str) -> str:
        model, node = self._model, self._model.node

        def part(outputs: int) -> tuple[str, int]:
            rows = outputs // op.experts
            return node("Mul", expert, model.integers(rows)), rows

        z, factor = self._weights.product(x, op.up, part(op.up.outputs)), None
        if op.is_gated:
            z, factor = model.split(z, 1, op.down.inputs, op.down.inputs)
        z = self._rms_norm(node("Sub", z, mean) if mean else z, op.activation_norm, op.epsilon)
        activated = (self._functions.gelu if op.gelu else self._functions.silu)(z)
        if factor:
            activated = node("Mul", activated, factor)
        activated = node("Mul", activated, node("Gather", gates, expert, axis=1))
        return self._weights.product(activated, op.down, part(op.down.outputs))
