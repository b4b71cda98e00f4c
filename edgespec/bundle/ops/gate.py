"""One value, gated by another."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from edgespec.bundle.ops.base import Operator
from edgespec.bundle.ops.forward import ForwardPass, gelu, sigmoid
from edgespec.bundle.tensors import Floats


class Activation(enum.IntEnum):
    SIGMOID = 0
    GELU = 1


@dataclass(frozen=True)
class Gate(Operator):
    """The activation of `gate`, times `width` columns of the input, plus an optional residual.

    `gate` has that width, or one column that serves them all.
    """

    input: str
    gate: str
    output: str
    width: int
    activation: Activation
    #: The first of the input's columns.
    column: int = 0
    residual: str | None = None

    always_written = ("residual", "column")

    @property
    def output_width(self) -> int:
        return self.width

    def fits(self, widths: Mapping[str, int]) -> bool:
        return (
            0 <= self.column < self.column + self.width <= widths.get(self.input, 0)
            and widths.get(self.gate) in (1, self.width)
            and (self.residual is None or widths.get(self.residual) == self.width)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        activate = gelu if self.activation == Activation.GELU else sigmoid
        x = values[self.input][:, self.column : self.column + self.width]
        y = activate(values[self.gate]) * x
        return y if self.residual is None else y + values[self.residual]
