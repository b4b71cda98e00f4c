"""Repacks a bundle's weights into lane order. kernels/cuda/weights.cuh describes the layout."""

import functools
import io
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.plan import Packer, Plan, make_plan
from edgespec.bundle.operators import Graph
from edgespec.bundle.tensors import Matrix, Tensor, WeightFile
from edgespec.native.binding import MatrixRecord

TILE_OUTPUTS = 16
_WEIGHTS_AT_A_TIME = 1 << 20


def divide_up(count: int, by: int) -> int:
    return -(-count // by)


@dataclass(frozen=True)
class Layout:
    """The sizes of a packed matrix."""

    bits: int
    group_size: int
    outputs: int
    inputs: int
    swiglu: bool = False
    #: Whether it is an expert's `down`, whose chunks are shorter.
    narrow: bool = False

    @staticmethod
    def of(matrix: Matrix | MatrixRecord, swiglu: object = False, narrow: bool = False) -> "Layout":
        sizes = matrix.bits, matrix.group_size, matrix.outputs, matrix.inputs
        return Layout(*sizes, bool(swiglu), narrow)

    @property
    def width(self) -> int:
        """Of the result."""
        return self.outputs // 2 if self.swiglu else self.outputs

    @property
    def tiles(self) -> int:
        return divide_up(self.outputs, TILE_OUTPUTS)

    @property
    def chunk_inputs(self) -> int:
        return min(64 if self.narrow else 128, 1024 // self.bits)

    @property
    def chunks(self) -> int:
        return divide_up(self.inputs, self.chunk_inputs)

    @property
    def record_bytes(self) -> int:
        header = {4: 4, 8: 2}.get(self.bits, 0) * (self.chunk_inputs // self.group_size)
        return TILE_OUTPUTS * (self.chunk_inputs * self.bits // 8 + header)

    @property
    def nbytes(self) -> int:
        return self.tiles * self.chunks * self.record_bytes


class GpuPacker(Packer):
    # What TensorRT asks of an input's address.
    alignment = 256

    def matrix(self, matrix: Matrix, swiglu: bool) -> MatrixRecord:
        return self._pack(matrix, Layout.of(matrix, swiglu))

    def expert(self, up: Matrix, down: Matrix) -> tuple[MatrixRecord, MatrixRecord]:
        return self.matrix(up, False), self._pack(down, Layout.of(down, narrow=True))

    def _pack(self, matrix: Matrix, layout: Layout) -> MatrixRecord:
        offset = self._place((matrix, layout), _records(matrix, self._weights, layout))
        return MatrixRecord(offset, matrix.bits, matrix.group_size, matrix.outputs, matrix.inputs)

    def bias(self, bias: Tensor, swiglu: bool) -> int:
        return self.vector(bias)


class _SkippingPacker(GpuPacker):
    def vector(self, vector: Tensor) -> int:
        return 0

    def _place(self, key: Hashable, pieces: Iterable[NDArray[Any]]) -> int:
        return 0


def plan_without_weights(graph: Graph) -> Plan:
    """For sizes and launches. Every weight is at offset 0."""
    return make_plan(graph, _SkippingPacker(WeightFile(Path()), io.BytesIO()))


def _records(matrix: Matrix, weights: WeightFile, layout: Layout) -> Iterator[NDArray[np.uint8]]:
    at_a_time = divide_up(_WEIGHTS_AT_A_TIME, TILE_OUTPUTS * matrix.inputs)
    for first in range(0, layout.tiles, at_a_time):
        tiles = range(first, min(first + at_a_time, layout.tiles))
        read = functools.partial(_read_tiles, weights, layout, tiles)
        parts = [_values(read(matrix.values, 8 if matrix.bits == 4 else 1), layout.bits)]
        if matrix.scales is not None:
            groups = [read(t, matrix.group_size) for t in matrix.tensors[1:]]
            parts.append(_headers(groups))
        flat = [np.ascontiguousarray(p).reshape(len(tiles), layout.chunks, -1) for p in parts]
        yield np.concatenate([part.view(np.uint8) for part in flat], axis=-1)


def _read_tiles(
    weights: WeightFile, layout: Layout, tiles: range, tensor: Tensor, inputs_per_entry: int
) -> NDArray[Any]:
    """[tiles, chunks, 16 rows, entries of a chunk], padded with zeros."""
    entries = layout.chunk_inputs // inputs_per_entry
    halves = range(0, layout.outputs, layout.width)
    rows = TILE_OUTPUTS // len(halves)
    padded = np.zeros((len(halves), len(tiles) * rows, layout.chunks * entries), tensor.dtype)
    for half, base in zip(padded, halves, strict=True):
        stop = min(tiles.stop * rows, layout.width)
        stored = weights.read(tensor, base + tiles.start * rows, base + stop)[:, : half.shape[1]]
        half[: len(stored), : stored.shape[1]] = stored
    by_tile = padded.reshape(len(halves), len(tiles), rows, layout.chunks, entries)
    return by_tile.transpose(1, 3, 0, 2, 4).reshape(
        len(tiles), layout.chunks, TILE_OUTPUTS, entries
    )


def _values(tiles: NDArray[Any], bits: int) -> NDArray[Any]:
    # One unit holds what goes into one register: two weights, or one float.
    unit = {4: np.uint8, 8: np.uint16}.get(bits, np.uint32)
    units = np.ascontiguousarray(tiles).view(unit).reshape(*tiles.shape[:2], -1)
    ordered: NDArray[Any] = np.take(units, _lane_order(units.shape[-1], units.itemsize), axis=-1)
    if bits == 8:
        ordered ^= np.uint16(0x8080)
    elif bits == 4:
        # Byte r of a word becomes its nibbles r and r + 4: swap nibbles, then bytes.
        ordered = ordered.view(np.uint32)
        for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
            swapped = (ordered ^ ordered >> np.uint32(shift)) & np.uint32(mask)
            ordered ^= swapped | swapped << np.uint32(shift)
    return ordered


@functools.cache
def _lane_order(units: int, unit_bytes: int) -> NDArray[np.intp]:
    operands_per_load = 4 // unit_bytes
    natural = np.arange(units).reshape(2, 8, -1, operands_per_load, 2, 4)
    # [r % 2, g, load, operand, r / 2, t] to [load, g, t, operand, r / 2, r % 2]
    return natural.transpose(2, 1, 5, 3, 4, 0).ravel()


def _headers(scales_and_offsets: list[NDArray[Any]]) -> NDArray[Any]:
    """[tiles, chunks, group, g, upper or lower row, scale or offset]"""
    stacked = np.stack(scales_and_offsets, axis=-1)
    tiles, chunks, _, groups, kinds = stacked.shape
    return stacked.reshape(tiles, chunks, 2, 8, groups, kinds).transpose(0, 1, 4, 3, 2, 5)
