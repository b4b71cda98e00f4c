"""encoder.json: the operations, and what the reference computes from them for one input."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from edgespec.bundle.encoder.ops import AnyOperation, Linear, Shape, tensors_of
from edgespec.bundle.tensors import WEIGHT_BITS, Floats, Matrix, Tensor, WeightFile
from edgespec.typed_json import as_type, parse_json

Values = Mapping[str, Floats]


@dataclass(frozen=True)
class KnownValues:
    """Of one sequence: float32 [rows, width], in the encoder's weights file."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    #: The error that the reference itself makes if it rounds activations to int8.
    rounding_error: float


@dataclass(frozen=True)
class EncoderGraph:
    #: `int8`, `fp16` or `fp32`.
    weights: str
    #: Their widths. All have as many rows.
    inputs: dict[str, int]
    operations: tuple[AnyOperation, ...]
    #: The value that each stands for.
    outputs: dict[str, str]
    #: What the host makes the inputs from, such as learned positions. No operation reads them.
    tables: dict[str, Matrix]
    #: The limits of one run. `most_rows` holds for all its sequences together.
    most_rows: int
    most_sequences: int
    known: KnownValues

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of every value. Raises ValueError at an operation that does not fit."""
        shapes = {name: Shape(width) for name, width in self.inputs.items()}
        for op in self.operations:
            is_ready = op.inputs and set(op.inputs) <= shapes.keys() and op.output not in shapes
            shape = op.shape(*(shapes[name] for name in op.inputs)) if is_ready else None
            if shape is None:
                raise ValueError(f"{type(op).__name__} {op.output} does not fit its inputs")
            shapes[op.output] = shape
        return shapes

    @property
    def row_multiple(self) -> int:
        """The rows of a sequence must be a multiple of this."""
        return math.lcm(*(shape.stride for shape in self.shapes.values()))

    @property
    def tensors(self) -> list[Tensor]:
        """Those of the operations."""
        return [tensor for op in self.operations for tensor in tensors_of(op)]

    @property
    def parameters(self) -> int:
        """Of its matrices."""
        matrices = (op.weight for op in self.operations if isinstance(op, Linear))
        return sum(matrix.outputs * matrix.inputs for matrix in matrices)

    def most_bytes(self, value: str) -> int:
        width, stride = self.shapes[value]
        return 4 * (self.most_rows // stride) * width

    def last_reads(self) -> list[set[str]]:
        """For each operation, the values that nothing needs after it."""
        needed, last = set(self.outputs.values()), []
        for op in reversed(self.operations):
            last.append(set(op.inputs) - needed)
            needed |= last[-1]
        return last[::-1]

    def to_json(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    @staticmethod
    def from_json(text: bytes, weight_bytes: int) -> "EncoderGraph":
        """Raises ValueError."""
        graph: EncoderGraph = as_type(EncoderGraph, parse_json(text))
        graph._check(weight_bytes)
        return graph

    def _check(self, weight_bytes: int) -> None:
        known, tables = self.known, self.tables.values()
        stored = [*self.tensors, *known.inputs.values(), *known.outputs.values()]
        stored += [tensor for table in tables for tensor in table.tensors]
        if not all(tensor.shape and min(tensor.shape) > 0 for tensor in stored):
            raise ValueError("a tensor is empty")
        made = self.shapes.keys() - self.inputs.keys()
        if not (self.inputs and self.outputs and set(self.outputs.values()) <= made):
            raise ValueError("'outputs' has an impossible value")
        rows = max((tensor.shape[0] for tensor in known.inputs.values()), default=0)

        def are_known(tensors: dict[str, Tensor], values: dict[str, str]) -> bool:
            shapes = {name: self.shapes[value] for name, value in values.items()}
            expected = {n: ("float32", (rows // s.stride, s.width)) for n, s in shapes.items()}
            return {name: (t.dtype, t.shape) for name, t in tensors.items()} == expected

        conditions = {
            "weights": self.weights in WEIGHT_BITS,
            "tables": all(table.is_well_formed() and table.bits > 4 for table in tables),
            "most_rows": rows <= self.most_rows and 0 < self.most_sequences <= self.most_rows,
            "known": are_known(known.inputs, {name: name for name in self.inputs})
            and are_known(known.outputs, self.outputs)
            and rows % self.row_multiple == 0
            and known.rounding_error >= 0,
        }
        for key, holds in conditions.items():
            if not holds:
                raise ValueError(f"'{key}' has an impossible value")
        if not all(0 <= tensor.offset <= weight_bytes - tensor.nbytes for tensor in stored):
            raise ValueError("a tensor lies outside the weights")


def run_encoder(
    graph: EncoderGraph,
    weights: WeightFile,
    inputs: Values,
    *,
    in_int8: bool = False,
) -> dict[str, Floats]:
    """The reference, on [sequences, rows, width].

    With `in_int8`, activations are rounded as the cpu backend rounds them.
    """
    values = dict(inputs)
    for op, done in zip(graph.operations, graph.last_reads(), strict=True):
        reads = [values[name] for name in op.inputs]
        if in_int8 and isinstance(op, Linear):
            values[op.output] = op.compute_in_int8(weights, reads[0])
        else:
            values[op.output] = op.compute(weights, *reads)
        for name in done:
            del values[name]
    return {name: values[value] for name, value in graph.outputs.items()}


def relative_error(expected: Values, found: Values) -> float:
    """The worst output's RMS error over its RMS. It is about 1 for nonsense, and NaN for NaN."""
    errors = [
        np.linalg.norm(found[name].astype(np.float64) - x)
        / max(float(np.linalg.norm(x.astype(np.float64))), 1e-30)
        for name, x in expected.items()
    ]
    return float(np.max(errors))
