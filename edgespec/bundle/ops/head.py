"""The LM head."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, TensorType, is_vector
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats, Matrix, Tensor
from edgespec.tree import TOP_K


@dataclass(frozen=True)
class Head(Operator):
    """The final norm, and logits for the rows that ask."""

    input: str
    weight: Matrix
    norm: Tensor
    epsilon: float
    #: Unless it is 0, a logit z becomes soft_cap * tanh(z / soft_cap).
    soft_cap: float = 0.0

    step_inputs = ("logit_rows",)

    @property
    def output(self) -> str:
        return "logits"

    @property
    def output_width(self) -> int:
        return self.weight.outputs

    @property
    def graph_outputs(self) -> dict[str, TensorType]:
        return {
            self.output: ("float32", ("asked", self.output_width)),
            "top_ids": ("int32", ("asked", TOP_K)),
            "top_probabilities": ("float32", ("asked", TOP_K)),
        }

    def fits(self, widths: Mapping[str, int]) -> bool:
        return (
            self.weight.is_well_formed()
            and widths.get(self.input) == self.weight.inputs
            and self.soft_cap >= 0
            and is_vector(self.norm, self.weight.inputs)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        x = forward.normalise(values[self.input], self.norm, self.epsilon)
        z = forward.multiply(x, self.weight, forward.weights)
        return self.soft_cap * np.tanh(z / self.soft_cap) if self.soft_cap else z
