"""Where ONNX Runtime's CPU provider has something much faster than the stock lowering."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.encoders.lowering import Lowering
from edgespec.bundle.encoder import ops
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.tensors import Tensor

_DOMAIN = "com.microsoft"


class CpuLowering(Lowering):
    def __init__(self, stored: StoredEncoder, folder: Path) -> None:
        super().__init__(stored, folder)
        self._rounded: dict[tuple[str, Tensor], tuple[str, str]] = {}

    def linear(self, op: ops.Linear, x: str) -> str:
        """In int8 it is twice as fast with AVX2. Scales by group would lose all of that."""
        if op.smoothing is None or op.weight.scales is None:
            return super().linear(op, x)
        model, node, read = self.model, self.model.node, self.weights.read
        if (x, op.smoothing) not in self._rounded:
            self._rounded[x, op.smoothing] = self._round(node("Mul", x, self.vector(op.smoothing)))
        integers, steps = self._rounded[x, op.smoothing]
        values, zero = read(op.weight.values), model.constant(128, np.uint8)
        zeros = [zero]
        if _may_saturate(values):
            values, zeros = values.view(np.uint8) ^ np.uint8(128), [zero, zero]
        weight = self.stored(f"{op.output}.weight", values[:, : op.weight.inputs].T)
        scales = model.constant(read(op.weight.scales)[:, 0])
        sums = node("MatMulIntegerToFloat", integers, weight, 1.0, scales, *zeros, domain=_DOMAIN)
        y = node("Mul", sums, steps)
        if op.outliers:
            chosen = node("Gather", x, model.integers(*op.outliers.channels), axis=2)
            weight = self.stored(f"{op.output}.outliers", read(op.outliers.weight).T)
            y = node("Add", y, node("MatMul", chosen, weight))
        return self.affine(y, None, op.bias)

    def _round(self, x: str) -> tuple[str, str]:
        """By row, so that no row's result depends on another's."""
        node = self.model.node
        largest = node("ReduceMax", node("Abs", x), axes=[-1])
        steps = node("Add", node("Div", largest, 127.0), ops.LEAST_STEP)
        scaled = node("Mul", x, node("Reciprocal", steps))
        return node("QuantizeLinear", scaled, 1.0, self.model.constant(128, np.uint8)), steps

    def activation(self, op: ops.Activation, x: str) -> str:
        fused = {"gelu": "Gelu", "gelu_tanh": "FastGelu"}.get(op.function)
        return self.model.node(fused, x, domain=_DOMAIN) if fused else super().activation(op, x)

    def attention(self, op: ops.Attention, q: str, k: str, v: str, mask: str = "") -> str:
        """Without a mask this is flash attention, which never holds all scores."""
        model = self.model
        masks = ["", model.cast(model.reshape(mask, 0, -1), np.int32)] if mask else []
        options: dict[str, Any] = {"num_heads": op.heads, "scale": op.scale}
        options["mask_filter_value"] = ops.MASKED_SCORE
        return model.node("MultiHeadAttention", q, k, v, *masks, domain=_DOMAIN, **options)


def _may_saturate(values: NDArray[Any]) -> bool:
    """Without VNNI, x86 adds two products of uint8 and int8 in int16. It widens two uint8 first."""
    sums = values[:, ::2].astype(np.int16) + values[:, 1::2]
    return 255 * int(np.abs(sums).max()) >= 2**15
