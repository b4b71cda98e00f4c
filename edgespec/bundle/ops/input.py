"""Reading the buffer of hidden states."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats


@dataclass(frozen=True)
class Input(Operator):
    """Some columns of the hidden state that the step lists for each row.

    A row for which it lists none takes `otherwise`, or else zeros.
    """

    output: str
    width: int
    column: int
    otherwise: str | None = None

    always_written = ("otherwise",)

    @property
    def output_width(self) -> int:
        return self.width

    def fits(self, widths: Mapping[str, int]) -> bool:
        return (
            self.width > 0
            and self.column >= 0
            and all(widths.get(name) == self.width for name in self.reads)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        y = np.zeros((len(forward.tokens), self.width), np.float32)
        if self.otherwise is not None:
            y[:] = values[self.otherwise]
        for row, source in enumerate(forward.state_rows.sources):
            if source >= 0:
                y[row] = forward.states[source, self.column : self.column + self.width]
        return y
