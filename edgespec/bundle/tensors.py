"""Weights in the bundle's neutral order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

WEIGHT_BITS = {"int8": 8, "int4": 4, "fp16": 16, "fp32": 32}
GROUP_SIZES = (32, 64, 128)
#: In a draft head, an offset from here on lies in the target's weights, packed or not.
BORROWED = 1 << 48
#: By bits: what export gives most of the matrices that it quantises itself.
USUAL_GROUP_SIZES = {4: 64, 8: 32, 16: 32, 32: 32}


def gate_and_up_group_size(bits: int, inputs: int) -> int:
    """What export gives a dense MLP. These are half of all weights, and wide ones lose little."""
    return 128 if bits == 4 and inputs >= 2048 and inputs % 128 == 0 else USUAL_GROUP_SIZES[bits]


@dataclass(frozen=True)
class Tensor:
    """A place in the weights file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize

    def rows(self, start: int, count: int) -> "Tensor":
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return replace(self, shape=(count, *self.shape[1:]), offset=offset)


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs] weights, with the inputs padded to whole groups.

    int8: weight = scale * value. int4: weight = scale * nibble + offset, with eight nibbles to an
    int32, lowest first. Each group of inputs has one fp16 scale and offset.
    """

    bits: int
    group_size: int
    inputs: int
    values: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group_size)

    @property
    def tensors(self) -> list[Tensor]:
        return [t for t in (self.values, self.scales, self.offsets) if t is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def rows(self, start: int, count: int) -> "Matrix":
        parts = (tensor.rows(start, count) for tensor in self.tensors)
        return Matrix(self.bits, self.group_size, self.inputs, *parts)

    def dequantise(
        self,
        values: NDArray[Any],
        scales: NDArray[np.float16] | None = None,
        offsets: NDArray[np.float16] | None = None,
    ) -> Floats:
        """From the same rows of each of its tensors."""
        if self.bits == 4:
            values = unpack_nibbles(values)
        groups = values.astype(np.float32, copy=False).reshape(len(values), self.groups, -1)
        if scales is not None:
            groups *= scales.astype(np.float32)[..., None]
        if offsets is not None:
            groups += offsets.astype(np.float32)[..., None]
        return groups.reshape(len(values), -1)[:, : self.inputs]

    def is_well_formed(self) -> bool:
        if self.bits not in WEIGHT_BITS.values() or self.group_size not in GROUP_SIZES:
            return False
        padded = self.groups * self.group_size
        per_group = ("float16", (self.outputs, self.groups))
        expected = {
            4: [("int32", (self.outputs, padded // 8)), per_group, per_group],
            8: [("int8", (self.outputs, padded)), per_group],
            16: [("float16", (self.outputs, padded))],
            32: [("float32", (self.outputs, padded))],
        }[self.bits]
        return self.inputs > 0 and [(t.dtype, t.shape) for t in self.tensors] == expected


Weight = TypeVar("Weight", Matrix, Tensor)


def borrowed(weight: Weight) -> Weight:
    """One of the target's, as a draft head names it."""
    if isinstance(weight, Tensor):
        return replace(weight, name=f"target.{weight.name}", offset=weight.offset + BORROWED)
    return Matrix(weight.bits, weight.group_size, weight.inputs, *map(borrowed, weight.tensors))


def is_borrowed(weight: Matrix | Tensor) -> bool:
    return (weight.values if isinstance(weight, Matrix) else weight).offset >= BORROWED


def pack_nibbles(nibbles: NDArray[np.uint8]) -> NDArray[np.int32]:
    return np.ascontiguousarray(nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(np.int32)


def unpack_nibbles(words: NDArray[np.int32]) -> NDArray[np.uint8]:
    pairs = words.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(words), -1)


class WeightFile:
    """Reads slices on demand. A mapping would count the whole file as this process's memory."""

    def __init__(self, path: Path, lender: Path | None = None) -> None:
        """`lender` holds the tensors that are borrowed."""
        self.path, self._lender = path, lender

    def read(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows start ... stop - 1 of the first axis."""
        rows, *rest = tensor.shape
        stop = rows if stop is None else min(stop, rows)
        offset = tensor.offset + start * (tensor.nbytes // rows)
        path = self.path
        if self._lender and is_borrowed(tensor):
            path, offset = self._lender, offset - BORROWED
        flat = np.fromfile(path, tensor.dtype, (stop - start) * prod(rest), offset=offset)
        return flat.reshape(stop - start, *rest)

    def dequantise(self, matrix: Matrix, start: int = 0, stop: int | None = None) -> Floats:
        return matrix.dequantise(*(self.read(tensor, start, stop) for tensor in matrix.tensors))


class WeightWriter:
    """Appends tensors to a new weights file."""

    ALIGNMENT = 64

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_bytes(b"")

    def write(self, name: str, array: NDArray[Any]) -> Tensor:
        return self.write_rows(name, [array])

    def write_rows(self, name: str, runs: Iterable[NDArray[Any]]) -> Tensor:
        """One tensor, from one or more runs of its rows."""
        with self.path.open("ab") as file:
            file.write(bytes(-file.tell() % self.ALIGNMENT))
            offset, rows = file.tell(), 0
            for run in runs:
                file.write(np.ascontiguousarray(run).data)
                rows += len(run)
        return Tensor(name, run.dtype.name, (rows, *run.shape[1:]), offset)
