"""An encoder's operations, each with its definition in NumPy.

A value is float32 [sequences, rows, width]. A sequence is one image, tile or text, and no operation
mixes two of them.
"""

import math
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from edgespec.bundle.ops.base import is_vector
from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile

#: Added to the score of a key that is only padding. It is finite in fp16.
MASKED_SCORE = -60000.0
#: Added to the step of a row's int8 values, which a row of zeros would otherwise lack.
LEAST_STEP = 1e-30

Function = Literal["gelu", "gelu_tanh", "relu", "silu"]


class Shape(NamedTuple):
    width: int
    #: One row stands for so many of the inputs'.
    stride: int = 1


class Operation(msgspec.Struct, frozen=True, tag=True, tag_field="op", forbid_unknown_fields=True):
    inputs: tuple[str, ...]
    output: str

    def shape(self, *inputs: Shape) -> Shape | None:
        """Of its output, or None if it does not fit its inputs."""
        return inputs[0] if len(inputs) == 1 else None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        raise NotImplementedError


class Outliers(msgspec.Struct, frozen=True):
    """Channels of an input that bypass int8."""

    channels: tuple[int, ...]
    #: float32 [outputs, channels].
    weight: Tensor

    def fit(self, matrix: Matrix) -> bool:
        shape = matrix.outputs, len(self.channels)
        are_inputs = len({c for c in self.channels if 0 <= c < matrix.inputs}) == shape[1]
        return are_inputs and (self.weight.dtype, self.weight.shape) == ("float32", shape)


class Linear(Operation, frozen=True):
    """With `smoothing`, a backend may round each row of x * smoothing to int8.

    The weight is then int8 too, and has one scale for all groups of an output.
    """

    weight: Matrix
    bias: Tensor | None = None
    smoothing: Tensor | None = None
    outliers: Outliers | None = None

    def shape(self, *inputs: Shape) -> Shape | None:
        weight = self.weight
        fits = weight.is_well_formed() and is_vector(self.bias, weight.outputs)
        if self.smoothing:
            fits = fits and weight.bits == 8 and is_vector(self.smoothing, weight.inputs)
        if self.outliers:
            fits = fits and bool(self.smoothing) and self.outliers.fit(weight)
        if fits and [x.width for x in inputs] == [weight.inputs]:
            return Shape(weight.outputs, inputs[0].stride)
        return None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        return _affine(inputs[0] @ self.floats(weights).T, weights, None, self.bias)

    def floats(self, weights: WeightFile) -> Floats:
        """[outputs, inputs]: the one matrix that its parts amount to."""
        matrix = _affine(weights.dequantise(self.weight), weights, self.smoothing, None)
        if self.outliers:
            matrix[:, self.outliers.channels] += weights.read(self.outliers.weight)
        return matrix

    def compute_in_int8(self, weights: WeightFile, x: Floats) -> Floats:
        if self.smoothing is None:
            return self.compute(weights, x)
        smooth = x * weights.read(self.smoothing)
        steps = np.abs(smooth).max(-1, keepdims=True) / 127 + np.float32(LEAST_STEP)
        y = np.round(smooth / steps) @ weights.dequantise(self.weight).T * steps
        if self.outliers:
            y += x[..., self.outliers.channels] @ weights.read(self.outliers.weight).T
        return _affine(y, weights, None, self.bias)


class Norm(Operation, frozen=True):
    """LayerNorm if `centred`, and else RMSNorm. Each run of `size` channels is normalised apart."""

    size: int
    centred: bool
    epsilon: float
    gain: Tensor | None = None
    bias: Tensor | None = None

    def shape(self, *inputs: Shape) -> Shape | None:
        fits = is_vector(self.gain, self.size) and is_vector(self.bias, self.size)
        return super().shape(*inputs) if fits and _divides(self.size, inputs[0].width) else None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        x = inputs[0].reshape(-1, self.size)
        if self.centred:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(self.epsilon))
        return _affine(x, weights, self.gain, self.bias).reshape(inputs[0].shape)


class Affine(Operation, frozen=True):
    """x * gain + bias, by channel."""

    gain: Tensor | None = None
    bias: Tensor | None = None

    def shape(self, *inputs: Shape) -> Shape | None:
        fits = all(is_vector(vector, inputs[0].width) for vector in (self.gain, self.bias))
        return super().shape(*inputs) if fits else None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        return _affine(inputs[0], weights, self.gain, self.bias)


class Activation(Operation, frozen=True):
    function: Function

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        x = inputs[0]
        if self.function == "relu":
            y = np.maximum(x, 0)
        elif self.function == "silu":
            y = x * (1 + np.tanh(x / 2)) / 2
        elif self.function == "gelu":
            y = x * (1 + _erf(x * math.sqrt(0.5))) / 2
        else:
            y = x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
        return np.asarray(y, np.float32)


class Clip(Operation, frozen=True):
    """None is no bound."""

    low: float | None
    high: float | None

    @property
    def bounds(self) -> tuple[float, float]:
        most = float(np.finfo(np.float32).max)
        return -most if self.low is None else self.low, most if self.high is None else self.high

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        return np.clip(inputs[0], *self.bounds)


class Add(Operation, frozen=True):
    def shape(self, *inputs: Shape) -> Shape | None:
        return inputs[0] if inputs == 2 * inputs[:1] else None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        return inputs[0] + inputs[1]


class Multiply(Operation, frozen=True):
    def shape(self, *inputs: Shape) -> Shape | None:
        return inputs[0] if inputs == 2 * inputs[:1] else None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        return inputs[0] * inputs[1]


class Rope(Operation, frozen=True):
    """Reads x, cosines and sines. A head has a pair of channels for each of those, in order.

    Within each run of `span` channels of a head, the pairs are (i, i + span / 2).
    """

    span: int

    def shape(self, *inputs: Shape) -> Shape | None:
        if len(inputs) != 3 or inputs[1] != inputs[2] or inputs[0].stride != inputs[1].stride:
            return None
        head = 2 * inputs[1].width
        fits = self.span % 2 == 0 and _divides(self.span, head) and _divides(head, inputs[0].width)
        return inputs[0] if fits else None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        half, rows = self.span // 2, inputs[0].shape[:2]
        cos, sin = (table.reshape(*rows, 1, -1, half) for table in inputs[1:])
        x = inputs[0].reshape(*rows, -1, cos.shape[-2], self.span)
        a, b = x[..., :half], x[..., half:]
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1).reshape(*rows, -1)


class Attention(Operation, frozen=True):
    """Reads queries, keys and values, and perhaps a mask of width 1: 0 for padding, and else 1."""

    heads: int
    scale: float

    def shape(self, *inputs: Shape) -> Shape | None:
        x = inputs[0]
        fits = inputs in ((x, x, x), (x, x, x, Shape(1, x.stride)))
        return x if fits and _divides(self.heads, x.width) else None

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        result = np.empty_like(inputs[0])
        size = result.shape[-1] // self.heads
        # A head at a time, since the scores of a large image take gigabytes.
        for start in range(0, result.shape[-1], size):
            q, k, v = (x[..., start : start + size] for x in inputs[:3])
            scores = (q * np.float32(self.scale)) @ k.swapaxes(1, 2)
            for mask in inputs[3:]:
                scores += (1 - mask.swapaxes(1, 2)) * np.float32(MASKED_SCORE)
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            result[..., start : start + size] = shares @ v / shares.sum(-1, keepdims=True)
        return result


class Merge(Operation, frozen=True):
    """Makes one row of each `count` in a row: their mean, or else all of them side by side."""

    count: int
    mean: bool

    def shape(self, *inputs: Shape) -> Shape | None:
        if len(inputs) != 1 or self.count < 1:
            return None
        width, stride = inputs[0]
        return Shape(width if self.mean else width * self.count, stride * self.count)

    def compute(self, weights: WeightFile, *inputs: Floats) -> Floats:
        sequences, rows, width = inputs[0].shape
        x = inputs[0].reshape(sequences, rows // self.count, self.count, width)
        return np.asarray(x.mean(2)) if self.mean else x.reshape(*x.shape[:2], -1)


AnyOperation = (
    Linear | Norm | Affine | Activation | Clip | Add | Multiply | Rope | Attention | Merge
)


def tensors_of(op: Operation) -> list[Tensor]:
    fields = msgspec.structs.astuple(op)
    of_matrices = [t for field in fields if isinstance(field, Matrix) for t in field.tensors]
    of_matrices += [field.weight for field in fields if isinstance(field, Outliers)]
    return of_matrices + [field for field in fields if isinstance(field, Tensor)]


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _affine(x: Floats, weights: WeightFile, gain: Tensor | None, bias: Tensor | None) -> Floats:
    x = x if gain is None else x * weights.read(gain)
    return x if bias is None else x + weights.read(bias)


def _erf(x: Floats) -> Floats:
    """NumPy has none. This is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x, dtype=np.float64))
    terms = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
    return np.asarray(np.sign(x) * (1 - np.polyval(terms, t) * np.exp(-np.square(x))), np.float32)
