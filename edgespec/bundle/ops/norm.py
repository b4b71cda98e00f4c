"""A norm whose result is a value of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, is_vector
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats, Tensor


@dataclass(frozen=True)
class Norm(Operator):
    """Optional RMSNorm, a factor, and an optional residual."""

    input: str
    output: str
    width: int
    gain: Tensor | None = None
    epsilon: float = 0.0
    scale: float = 1.0
    residual: str | None = None

    always_written = ("gain", "residual", "epsilon", "scale")

    @property
    def output_width(self) -> int:
        return self.width

    def fits(self, widths: Mapping[str, int]) -> bool:
        are_as_wide = all(widths.get(name) == self.width for name in self.reads)
        return are_as_wide and is_vector(self.gain, self.width)

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        y = forward.normalise(values[self.input], self.gain, self.epsilon) * np.float32(self.scale)
        return y if self.residual is None else y + values[self.residual]
