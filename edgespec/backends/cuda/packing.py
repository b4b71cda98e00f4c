"""Repacks a bundle's weights into lane order. kernels/cuda/weights.cuh describes the layout."""

import functools
import io
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.cuda.layout import SPAN, TILE_OUTPUTS, Layout, divide_up
from edgespec.backends.cuda.operators import GPU_OPERATORS
from edgespec.backends.plan import Packer, Plan, make_plan
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Operator
from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile
from edgespec.native.binding import MatrixRecord, VectorRecord

_WEIGHTS_AT_A_TIME = 1 << 20


class GpuPacker(Packer):
    # What TensorRT asks of an input's address.
    alignment = 256

    def _matrix(self, op: Operator, field: str, matrix: Matrix) -> MatrixRecord:
        layout = GPU_OPERATORS[type(op)].layout(op, field, matrix)
        pieces = (_planes if layout.has_planes else _records)(matrix, self._weights, layout)
        offset, _ = self._place((matrix, layout), pieces)
        return layout.record(offset)


class _MeasuringPacker(GpuPacker):
    end = 0

    def _vector(self, op: Operator, field: str, vector: Tensor) -> VectorRecord:
        return VectorRecord(*self._place((vector, vector), ()))

    def _place(self, key: Hashable, pieces: Iterable[NDArray[Any]]) -> tuple[int, int]:
        assert isinstance(key, tuple)
        if key not in self._places:
            self._places[key] = self.end + -self.end % self.alignment, key[1].nbytes
            self.end = sum(self._places[key])
        return self._places[key]


def plan_of(graph: Graph, target: Plan | None = None) -> Plan:
    """The plan that packing gives, without reading a weight."""
    return plan_and_size_of(graph, target)[0]


def plan_and_size_of(graph: Graph, target: Plan | None = None) -> tuple[Plan, int]:
    packer = _MeasuringPacker(WeightFile(Path()), io.BytesIO())
    return make_plan(graph, packer, target), packer.end


def _runs_of_tiles(layout: Layout) -> list[range]:
    at_a_time = divide_up(_WEIGHTS_AT_A_TIME, TILE_OUTPUTS * layout.inputs)
    tiles = range(layout.tiles)
    return [tiles[first : first + at_a_time] for first in tiles[::at_a_time]]


def _records(matrix: Matrix, weights: WeightFile, layout: Layout) -> Iterator[NDArray[Any]]:
    def read_groups(tiles: range) -> list[NDArray[Any]]:
        tensors = matrix.tensors[1:]
        return [_read_tiles(weights, layout, tiles, t, matrix.group_size) for t in tensors]

    is_int4, factors = layout.bits == 4, []
    if is_int4 and layout.narrow:
        shared = _int4_exponents(*read_groups(range(layout.tiles))).max(keepdims=True)
    for tiles in _runs_of_tiles(layout):
        values = _read_tiles(weights, layout, tiles, matrix.values, 8 if is_int4 else 1)
        parts, groups = [_values(values, layout.bits)], read_groups(tiles)
        if is_int4:
            k = shared if layout.narrow else _int4_exponents(*groups)
            nibble = np.repeat([24, 20], TILE_OUTPUTS // 2)[:, None]
            groups = [_times_power(groups[0], nibble - k), _times_power(groups[1], -k)]
            factors.append(np.ldexp(np.float32(1), k).ravel())
        yield _side_by_side([*parts, _headers(groups)] if groups else parts)
    yield from factors[:1] if layout.narrow else factors


def _int4_exponents(scales: NDArray[Any], offsets: NDArray[Any]) -> NDArray[np.int32]:
    return _exponents(np.maximum(_largest(scales), _largest(offsets) * np.float32(2**-23))) + 8


def _largest(groups: NDArray[Any]) -> Floats:
    """Of each output's finite magnitudes, as [tiles, 1, 16, 1]."""
    finite = np.nan_to_num(np.abs(groups.astype(np.float32)), posinf=0)
    largest: Floats = finite.max(axis=(1, 3), keepdims=True)
    return largest


def _exponents(magnitudes: Floats) -> NDArray[np.int32]:
    """Each is below 2 to its exponent."""
    exponents: NDArray[np.int32] = np.frexp(np.maximum(magnitudes, np.float32(2**-48)))[1]
    return exponents


def _times_power(halves: NDArray[Any], exponents: NDArray[Any]) -> NDArray[np.float16]:
    scaled: NDArray[np.float16] = np.ldexp(halves.astype(np.float32), exponents).astype(np.float16)
    return scaled


def _side_by_side(parts: list[NDArray[Any]], axes: int = 2) -> NDArray[np.uint8]:
    """Their bytes, joined within each entry of their first axes."""
    flat = [np.ascontiguousarray(part).reshape(*part.shape[:axes], -1) for part in parts]
    return np.concatenate([part.view(np.uint8) for part in flat], axis=-1)


def _planes(matrix: Matrix, weights: WeightFile, layout: Layout) -> Iterator[NDArray[Any]]:
    """kernels/cuda/table.cuh describes the layout, and predict.cuh the variances."""
    assert matrix.scales
    factors, of_tokens, of_groups = [], [], np.zeros((layout.chunks, 4))
    for tiles in _runs_of_tiles(layout):
        signed = _read_tiles(weights, layout, tiles, matrix.values, 1)
        values: NDArray[Any] = signed.view(np.uint8) ^ 0x80
        scales = _read_tiles(weights, layout, tiles, matrix.scales, 32)
        k = _exponents(_largest(scales)) - 8
        factors.append(np.ldexp(np.float32(1), k).ravel())
        headers = _times_power(scales, -k).reshape(len(tiles), -1, 2, 8, 2, 2).swapaxes(2, 4)
        high = _side_by_side([_nibble_words(values >> 4), headers])
        yield _side_by_side([high, _nibble_words(values & 15)], axes=1)

        left_out = (values & 15).reshape(*scales.shape, 32) - np.float32(7.5)
        squares = np.nan_to_num(scales.astype(np.float32), posinf=0, neginf=0) ** 2
        variances = np.einsum("...i,...i", left_out, left_out) / 32 * squares
        of_tokens.append(variances.sum(axis=(1, 3)).ravel())
        of_groups += variances.sum(axis=(0, 2))
    tokens = np.pad(np.concatenate(of_tokens), (0, -layout.tiles * TILE_OUTPUTS % SPAN))
    yield from factors
    yield (of_groups / (of_groups.sum() or 1)).astype(np.float32)
    yield tokens
    yield tokens.reshape(-1, SPAN).max(axis=1)


def _nibble_words(nibbles: NDArray[np.uint8]) -> NDArray[np.uint8]:
    # [tile, chunk, row, 64 inputs, group, k / 2, k % 2, t, element]
    # to [tile, chunk, 64 inputs, row, t, group, element, k / 2, k % 2]
    split = nibbles.reshape(*nibbles.shape[:3], 2, 2, 2, 2, 4, 2)
    split = split.transpose(0, 1, 3, 2, 7, 4, 8, 5, 6)
    return split[..., 0] | split[..., 1] << np.uint8(4)


def _read_tiles(
    weights: WeightFile, layout: Layout, tiles: range, tensor: Tensor, inputs_per_entry: int
) -> NDArray[Any]:
    """[tiles, chunks, 16 rows, entries of a chunk], padded with zeros."""
    entries = divide_up(layout.chunk_inputs, inputs_per_entry)
    halves = range(0, layout.outputs, layout.width)
    rows = TILE_OUTPUTS // len(halves)
    padded = np.zeros((len(halves), len(tiles) * rows, layout.chunks * entries), tensor.dtype)
    for half, base in zip(padded, halves, strict=True):
        stop = min(tiles.stop * rows, layout.width)
        stored = weights.read(tensor, base + tiles.start * rows, base + stop)
        if inputs_per_entry > layout.chunk_inputs:
            stored = stored.repeat(inputs_per_entry // layout.chunk_inputs, axis=1)
        stored = stored[:, : half.shape[1]]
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
