"""Operators that edgespec does not have, declared as docs/extending.md says."""

import enum
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops import OPERATORS, Linear, Operator
from edgespec.bundle.ops.base import is_vector
from edgespec.bundle.tensors import Matrix, Tensor
from tests.support.graphs import RandomModel


class Curve(enum.IntEnum):
    NONE = 0
    TANH = 1


@dataclass(frozen=True)
class Blend(Operator):
    """It has a field of every type, and a cache."""

    left: str
    output: str
    right: str
    gain: Tensor
    taps: int
    mixer: Matrix | None = None
    share: float = 1.0
    curve: Curve = Curve.NONE
    negates: bool = False
    shift: Tensor | None = None
    residual: str | None = None

    step_inputs = ("parents",)
    cache_name = "taps"

    @property
    def output_width(self):
        return self.gain.shape[0]

    def cache_type(self, cache_bits):
        return "float32", (self.taps, self.output_width)

    def fits(self, widths):
        width = self.output_width
        return all(widths.get(name) == width for name in self.reads) and is_vector(
            self.shift, width
        )

    def compute(self, values, forward):
        y = values[self.left] * forward.weights.read(self.gain) + self.share * values[self.right]
        return np.tanh(y) if self.curve is Curve.TANH else y


@dataclass(frozen=True)
class Project(Operator):
    """A Linear with fewer fields in another order, so that it can use the same kernel."""

    epsilon: float
    norm: Tensor
    table: Matrix
    output: str
    input: str

    @property
    def output_width(self):
        return self.table.outputs

    def fits(self, widths):
        return widths.get(self.input) == self.table.inputs

    def compute(self, values, forward):
        linear = Linear(self.input, self.output, self.table, self.norm, self.epsilon)
        return linear.compute(values, forward)


def with_blend(folder, monkeypatch, options=lambda model: {}):
    monkeypatch.setitem(OPERATORS, "Blend", Blend)
    model = RandomModel(folder, 8).add_attention()
    model.operators.append(Blend("x0", "y", model.newest, model.vector(45), 3, **options(model)))
    return model.finish()


def with_project(folder, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Project", Project)
    model = RandomModel(folder, 8)
    model.operators.append(Project(0.5, model.vector(45), model.matrix(70, 45), "y", "x0"))
    return model.finish()
