"""Weights as they are stored, and the nodes that expand them to float32 for a moment."""

from collections.abc import Sequence

import numpy as np

from edgespec.backends.onnxruntime.layout import PIECE_WEIGHTS
from edgespec.backends.onnxruntime.writer import ModelWriter
from edgespec.bundle.tensors import Matrix, Tensor, WeightFile, WeightWriter, unpack_nibbles


class StoredWeights:
    """Copies each tensor to the data file when it is first used, so a tied one is stored once."""

    def __init__(self, model: ModelWriter, source: WeightFile, data: WeightWriter) -> None:
        self._model = model
        self._source = source
        self._data = data
        self._names: dict[Tensor, str] = {}

    def vector(self, tensor: Tensor) -> str:
        return self._store(tensor)

    def rows(self, matrix: Matrix, indices: str) -> str:
        """[indices, inputs]"""
        model = self._model
        parts = [model.node("Gather", name, indices) for name in self._matrix(matrix)]
        rows = self._expand(matrix, parts)
        if not _padding(matrix):
            return rows
        return model.node("Slice", rows, *map(model.integers, (0, matrix.inputs, 1)))

    def product(self, x: str, matrix: Matrix, part: tuple[str, int] | None = None) -> str:
        """[rows, inputs] to [rows, outputs]. A `part` is a first output, int64 [1], and a count."""
        model, stored = self._model, self._matrix(matrix)
        if padding := _padding(matrix):
            x = model.node("Pad", x, model.integers(0, 0, 0, padding))
        first, outputs = part or (None, matrix.outputs)
        step = max(1, PIECE_WEIGHTS // matrix.inputs)
        if first is None and (matrix.bits == 32 or step >= outputs):
            return model.node("Gemm", x, self._expand(matrix, stored), transB=1)
        products = []
        for start in range(0, outputs, step):
            bounds = [model.integers(start), model.integers(min(start + step, outputs))]
            if first is not None:
                bounds = [model.node("Add", first, bound) for bound in bounds]
            piece = self._expand(matrix, [model.node("Slice", name, *bounds) for name in stored])
            products.append(model.node("Gemm", x, piece, transB=1))
        return model.node("Concat", *products, axis=1)

    def _expand(self, matrix: Matrix, parts: Sequence[str]) -> str:
        """Some rows of a matrix's tensors, as float32 [rows, padded inputs].

        Blocked DequantizeLinear and 4-bit types would need a newer opset than `writer` declares.
        """
        if matrix.bits == 32:
            return parts[0]
        model = self._model
        values, *per_group = [model.cast(part) for part in parts]
        if matrix.bits == 16:
            return values
        if matrix.bits == 4:
            high = model.node("Floor", model.node("Mul", values, 1 / 16))
            low = model.node("Sub", values, model.node("Mul", high, 16))
            values = model.node("Concat", low, high, axis=2)
        for kind, operand in zip(("Mul", "Add"), per_group, strict=False):
            values = model.node(kind, values, operand)
        return model.reshape(values, -1, matrix.groups * matrix.group_size)

    def _matrix(self, matrix: Matrix) -> list[str]:
        groups = matrix.groups if matrix.bits < 16 else None
        return [self._store(tensor, groups) for tensor in matrix.tensors]

    def _store(self, tensor: Tensor, groups: int | None = None) -> str:
        """With `groups`, as [outputs, groups, ...]. Byte i of a group of n nibbles then holds
        nibbles i and i + n / 2, so that unpacking need not interleave.
        """
        if tensor not in self._names:
            array = self._source.read(tensor)
            if groups is not None and array.dtype == np.int32:
                halves = unpack_nibbles(array).reshape(len(array), groups, 2, -1)
                array = halves[:, :, 0] | halves[:, :, 1] << 4
            elif groups is not None:
                array = array.reshape(len(array), groups, -1)
            written = self._data.write(f"weight.{len(self._names)}", array)
            self._names[tensor] = self._model.external(written)
        return self._names[tensor]


def _padding(matrix: Matrix) -> int:
    return -matrix.inputs % matrix.group_size
