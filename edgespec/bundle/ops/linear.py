"""A matrix multiplication, with what the kernels fuse into it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, is_vector
from edgespec.bundle.ops.forward import ForwardPass, gelu, silu
from edgespec.bundle.tensors import Floats, Matrix, Tensor


@dataclass(frozen=True)
class Linear(Operator):
    """Optional RMSNorm, a matrix multiplication, then optional bias, SwiGLU and residual.

    With SwiGLU, the first half of the matrix's outputs is the gate. `gelu` makes that GeGLU.
    """

    input: str
    output: str
    weight: Matrix
    norm: Tensor | None = None
    epsilon: float = 0.0
    bias: Tensor | None = None
    swiglu: bool = False
    residual: str | None = None
    gelu: bool = False

    always_written = ("norm", "bias", "residual", "epsilon", "swiglu")

    @property
    def output_width(self) -> int:
        return self.weight.outputs // (2 if self.swiglu else 1)

    def fits(self, widths: Mapping[str, int]) -> bool:
        return (
            self.weight.is_well_formed()
            and widths.get(self.input) == self.weight.inputs
            and is_vector(self.norm, self.weight.inputs)
            and is_vector(self.bias, self.weight.outputs)
            and not (self.swiglu and self.weight.outputs % 2)
            and (self.swiglu or not self.gelu)
            and (self.residual is None or widths.get(self.residual) == self.output_width)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x = forward.normalise(values[self.input], self.norm, self.epsilon)
        y = forward.multiply(x, self.weight, forward.weights)
        if self.bias is not None:
            y = y + forward.weights.read(self.bias)
        if self.swiglu:
            gate, up = np.split(y, 2, axis=1)
            y = (gelu if self.gelu else silu)(gate) * up
        return y if self.residual is None else y + values[self.residual]
