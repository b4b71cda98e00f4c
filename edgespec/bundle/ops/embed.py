"""The embedding table."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats, Matrix


@dataclass(frozen=True)
class Embed(Operator):
    """Token ids to rows of a table."""

    output: str
    weight: Matrix

    step_inputs = ("tokens",)

    @property
    def output_width(self) -> int:
        return self.weight.inputs

    def fits(self, widths: Mapping[str, int]) -> bool:
        return self.weight.is_well_formed()

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        rows = [forward.weights.dequantise(self.weight, id_, id_ + 1) for id_ in forward.tokens]
        return np.vstack(rows)
