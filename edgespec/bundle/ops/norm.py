"""A norm whose result is a value of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, is_vector
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats, Tensor


@dataclass(frozen=True)
class Norm(Operator):
    """Optional RMSNorm, a factor, and an optional residual with a factor of its own."""

    input: str
    output: str
    width: int
    gain: Tensor | None = None
    epsilon: float = 0.0
    scale: float = 1.0
    residual: str | None = None
    #: So many equal slices of a row are normalised apart, with one gain.
    groups: int = 1
    residual_scale: float = 1.0

    always_written = ("gain", "residual", "epsilon", "scale")

    @property
    def output_width(self) -> int:
        return self.width

    def fits(self, widths: Mapping[str, int]) -> bool:
        are_as_wide = all(widths.get(name) == self.width for name in self.reads)
        divides = self.groups > 0 and self.width % self.groups == 0
        return are_as_wide and divides and is_vector(self.gain, self.width // self.groups)

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x = values[self.input]
        y = forward.normalise(x.reshape(len(x), self.groups, -1), self.gain, self.epsilon)
        y = y.reshape(x.shape) * np.float32(self.scale)
        if self.residual is None:
            return y
        return y + values[self.residual] * np.float32(self.residual_scale)
