"""An encoder is described by calls that each take values by name, and return a new one's name."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from edgespec.bundle.encoder import ops
from edgespec.bundle.encoder.graph import (
    EncoderGraph,
    KnownValues,
    Values,
    relative_error,
    run_encoder,
)
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.manifest import ENCODER_GRAPH_FILE, ENCODER_WEIGHTS_FILE
from edgespec.bundle.tensors import Matrix, Tensor, WeightFile, WeightWriter
from edgespec.errors import ExportError
from edgespec_export.encoders.matrices import with_matrices, write_matrix
from edgespec_export.quantise import FLOAT32, Scheme, scheme_for

# By the names that transformers gives them.
_FUNCTIONS: dict[str, ops.Function] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_KNOWN_ROWS = 64


class EncoderBuilder:
    """Writes the encoder's two files into `folder`. Under int4, an encoder is int8."""

    def __init__(self, folder: Path, weights: str) -> None:
        self._folder, self._weights = folder, "int8" if weights == "int4" else weights
        self._writer = WeightWriter(folder / ENCODER_WEIGHTS_FILE)
        self._inputs: dict[str, int] = {}
        self._tables: dict[str, Matrix] = {}
        self._operations: list[ops.AnyOperation] = []
        #: They are written last, once their inputs are known.
        self._floats: dict[str, torch.Tensor] = {}
        self._shapes: dict[str, ops.Shape] = {}

    def input(self, name: str, width: int) -> str:
        self._inputs[name], self._shapes[name] = width, ops.Shape(width)
        return name

    def table(self, name: str, rows: torch.Tensor, *, exact: bool = True) -> None:
        """[rows, width], for the host. Unless `exact`, it is stored as the matrices are."""
        scheme = FLOAT32 if exact else self._scheme
        self._tables[name] = write_matrix(self._writer, name, rows.detach(), scheme)

    def linear(self, x: str, weight: torch.Tensor, bias: torch.Tensor | None = None) -> str:
        """`weight` is [outputs, inputs]."""
        self._floats[self._name], matrix = weight.detach(), FLOAT32.outline("", *weight.shape)
        return self._add(ops.Linear((x,), self._name, matrix, self._vector("bias", bias)))

    def layer_norm(
        self, x: str, gain: torch.Tensor | None, bias: torch.Tensor | None, epsilon: float
    ) -> str:
        vectors = self._vector("gain", gain), self._vector("bias", bias)
        return self._add(ops.Norm((x,), self._name, self._shapes[x].width, True, epsilon, *vectors))

    def rms_norm(
        self, x: str, gain: torch.Tensor | None, epsilon: float, size: int | None = None
    ) -> str:
        """With a `size`, each head of that size is normalised apart, with the same gain."""
        size, vector = size or self._shapes[x].width, self._vector("gain", gain)
        return self._add(ops.Norm((x,), self._name, size, False, epsilon, vector))

    def affine(self, x: str, gain: torch.Tensor | None, bias: torch.Tensor | None = None) -> str:
        vectors = self._vector("gain", gain), self._vector("bias", bias)
        return self._add(ops.Affine((x,), self._name, *vectors))

    def activation(self, x: str, function: str) -> str:
        """`function` is a config's `hidden_act`."""
        if function not in _FUNCTIONS:
            raise ExportError(
                f"The encoder's activation is {function}, which edgespec lacks; choose a model "
                f"with one of {', '.join(_FUNCTIONS)}."
            )
        return self._add(ops.Activation((x,), self._name, _FUNCTIONS[function]))

    def clip(self, x: str, low: float, high: float) -> str:
        bounds = [None if math.isinf(bound) else float(bound) for bound in (low, high)]
        return x if bounds == [None, None] else self._add(ops.Clip((x,), self._name, *bounds))

    def add(self, a: str, b: str) -> str:
        return self._add(ops.Add((a, b), self._name))

    def multiply(self, a: str, b: str) -> str:
        return self._add(ops.Multiply((a, b), self._name))

    def rope(self, x: str, cos: str, sin: str, span: int | None = None) -> str:
        """`cos` and `sin` are half as wide as a head. By default the `span` is a whole head."""
        return self._add(ops.Rope((x, cos, sin), self._name, span or 2 * self._shapes[cos].width))

    def attention(
        self, q: str, k: str, v: str, heads: int, scale: float | None = None, mask: str = ""
    ) -> str:
        scale = (self._shapes[q].width / heads) ** -0.5 if scale is None else scale
        inputs = (q, k, v, mask) if mask else (q, k, v)
        return self._add(ops.Attention(inputs, self._name, heads, scale))

    def join(self, x: str, count: int) -> str:
        """Each `count` rows in a row become one, side by side."""
        return self._add(ops.Merge((x,), self._name, count, mean=False))

    def mean(self, x: str, count: int) -> str:
        return self._add(ops.Merge((x,), self._name, count, mean=True))

    def outline(
        self, outputs: Mapping[str, str], most_rows: int, most_sequences: int = 1
    ) -> EncoderGraph:
        """Its matrices have only their shapes."""
        return EncoderGraph(
            self._weights,
            self._inputs,
            tuple(self._operations),
            dict(outputs),
            self._tables,
            most_rows,
            most_sequences,
            KnownValues({}, {}, 0.0),
        )

    def finish(
        self,
        outputs: Mapping[str, str],
        samples: Sequence[Values],
        most_rows: int,
        most_sequences: int = 1,
    ) -> StoredEncoder:
        """Each of the `samples` has the inputs of one typical sequence, as [rows, width].

        They calibrate int8, and the start of the first gives the reference values.
        """
        graph = self.outline(outputs, most_rows, most_sequences)
        operations = with_matrices(graph, self._floats, samples, self._writer)
        graph = dataclasses.replace(graph, operations=tuple(operations))
        graph = dataclasses.replace(graph, known=self._known_values(graph, samples[0]))
        (self._folder / ENCODER_GRAPH_FILE).write_bytes(graph.to_json())
        return StoredEncoder.at(self._folder)

    def _known_values(self, graph: EncoderGraph, sample: Values) -> KnownValues:
        rows = _KNOWN_ROWS + -_KNOWN_ROWS % graph.row_multiple
        inputs = {name: np.asarray(sample[name][None, :rows], np.float32) for name in graph.inputs}
        weights = WeightFile(self._writer.path)
        outputs = run_encoder(graph, weights, inputs)
        if not all(np.isfinite(x).all() for x in outputs.values()):
            raise ExportError(
                "The encoder computes values that are NaN or infinite; check the checkpoint."
            )
        rounded = (
            run_encoder(graph, weights, inputs, in_int8=True)
            if self._weights == "int8"
            else outputs
        )
        write = self._writer.write
        return KnownValues(
            {name: write(f"known.inputs.{name}", x[0]) for name, x in inputs.items()},
            {name: write(f"known.outputs.{name}", x[0]) for name, x in outputs.items()},
            relative_error(outputs, rounded),
        )

    @property
    def _name(self) -> str:
        """Of the next operation's output."""
        return f"value.{len(self._operations)}"

    @property
    def _scheme(self) -> Scheme:
        return scheme_for(self._weights, "other", 0)

    def _add(self, op: ops.AnyOperation) -> str:
        shape = op.shape(*(self._shapes[name] for name in op.inputs))
        if shape is None:
            raise ExportError(
                f"The tensors of the encoder's operation {len(self._operations)}, a "
                f"{type(op).__name__}, do not fit each other or the config; check the checkpoint."
            )
        self._shapes[op.output] = shape
        self._operations.append(op)
        return op.output

    def _vector(self, role: str, vector: torch.Tensor | None) -> Tensor | None:
        if vector is None:
            return None
        return self._writer.write(f"{self._name}.{role}", vector.detach().float().numpy())
