"""Writing the buffer of hidden states."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats


@dataclass(frozen=True)
class Tap(Operator):
    """Copies a value, times `scale`, to some columns of the step's hidden states, if it has any.

    A copy is needed because plans reuse their buffers, and TensorRT owns its activations.
    Without `every_row`, a backend may leave out the rows that need no logits.
    """

    input: str
    column: int
    scale: float = 1.0
    every_row: bool = True

    always_written = ("scale", "every_row")

    @property
    def output(self) -> str:
        return ""

    @property
    def output_width(self) -> int:
        return 0

    def fits(self, widths: Mapping[str, int]) -> bool:
        return self.input in widths and self.column >= 0

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x, first = values[self.input], forward.state_rows.destination
        if first is not None:
            columns = slice(self.column, self.column + x.shape[1])
            forward.states[first : first + len(x), columns] = x * np.float32(self.scale)
        return x[:, :0]
