"""The small functions that several operators' lowerings use."""

import math

from edgespec.backends.onnxruntime.weights import StoredWeights
from edgespec.backends.onnxruntime.writer import ModelWriter
from edgespec.bundle.tensors import Tensor


class Functions:
    def __init__(self, model: ModelWriter, weights: StoredWeights) -> None:
        self.model, self.weights, self._node = model, weights, model.node

    def rms_norm(self, x: str, gain: Tensor | None, epsilon: float) -> str:
        """If there is a gain."""
        if gain is None:
            return x
        return self._node("Mul", self.normalised(x, epsilon), self.weights.vector(gain))

    def normalised(self, x: str, epsilon: float) -> str:
        node = self._node
        mean_square = node("ReduceMean", node("Mul", x, x), axes=[-1])
        return node("Div", x, node("Sqrt", node("Add", mean_square, epsilon)))

    def silu(self, x: str) -> str:
        return self._node("Mul", x, self._node("Sigmoid", x))

    def gelu(self, x: str) -> str:
        """The tanh form, in which (1 + tanh u) / 2 is the sigmoid of 2u."""
        node = self._node
        inner = node("Mul", x, node("Add", node("Mul", node("Mul", x, x), 0.044715), 1))
        return node("Mul", x, node("Sigmoid", node("Mul", inner, 2 * math.sqrt(2 / math.pi))))

    def columns(self, x: str, start: int, stop: int) -> str:
        return self._node("Slice", x, *map(self.model.integers, (start, stop, 1)))

    def without_faults(self, x: str) -> tuple[str, str]:
        """x with 0 for what is not finite, and a tensor that is NaN there and 0 elsewhere."""
        node = self._node
        fault = node("Sub", x, x)
        return node("Where", node("Equal", fault, 0), x, 0), fault
