"""Repacks a bundle's weights into panels. kernels/cpu/kernel_table.h describes the layout."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.plan import Packer
from edgespec.bundle.ops import Linear, Operator
from edgespec.bundle.tensors import Matrix, Tensor, WeightFile, unpack_nibbles
from edgespec.native.binding import CPU_ALTERNATING, MatrixRecord, VectorRecord

LANES = 16
_STRIPES = 4
_BLOCK = 32
_OUTPUTS_AT_A_TIME = 64 * LANES


class CpuPacker(Packer):
    alignment = 64

    def __init__(self, weights: WeightFile, file: BinaryIO, isa: str) -> None:
        super().__init__(weights, file)
        self._isa = isa

    def _matrix(self, op: Operator, field: str, matrix: Matrix) -> MatrixRecord:
        swiglu = isinstance(op, Linear) and op.swiglu
        pieces = _packed(matrix, self._weights, swiglu, self._isa)
        return MatrixRecord(
            *self._place((matrix, swiglu), pieces),
            bits=matrix.bits,
            group_size=matrix.group_size if matrix.bits <= 8 else _BLOCK,
            outputs=matrix.outputs,
            inputs=matrix.inputs,
            layout=CPU_ALTERNATING if swiglu else 0,
        )

    def _vector(self, op: Operator, field: str, vector: Tensor) -> VectorRecord:
        if not (isinstance(op, Linear) and field == "bias"):
            return super()._vector(op, field, vector)

        def panels(start: int, stop: int) -> NDArray[Any]:
            return _by_panel(self._weights.read(vector, start, stop))

        pieces = _in_panel_order(panels, vector.shape[0], op.swiglu)
        return VectorRecord(*self._place((vector, op.swiglu), pieces))


def _in_panel_order(
    panels: Callable[[int, int], NDArray[Any]], outputs: int, swiglu: bool
) -> Iterable[NDArray[Any]]:
    """Gate and up alternate, so that one task has both halves of its 16 outputs."""
    width = outputs // 2 if swiglu else outputs
    for start in range(0, width, _OUTPUTS_AT_A_TIME):
        stop = min(start + _OUTPUTS_AT_A_TIME, width)
        halves = [panels(base + start, base + stop) for base in range(0, outputs, width)]
        yield np.stack(halves, axis=1)


def _by_panel(rows: NDArray[Any]) -> NDArray[Any]:
    """[outputs, ...] to [panels, LANES, ...], padded with zeros."""
    if missing := -len(rows) % LANES:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, LANES, *rows.shape[1:])


def _packed(matrix: Matrix, weights: WeightFile, swiglu: bool, isa: str) -> Iterable[NDArray[Any]]:
    blocks = functools.partial(_blocks, matrix, weights, isa)
    held = list(_in_panel_order(blocks, matrix.outputs, swiglu))
    for stripe in range(_STRIPES):
        yield from (piece[..., stripe, :] for piece in held)
    if matrix.scales is not None:
        headers = functools.partial(_headers, matrix, weights)
        yield from _in_panel_order(headers, matrix.outputs, swiglu)


def _blocks(matrix: Matrix, weights: WeightFile, isa: str, start: int, stop: int) -> NDArray[Any]:
    """[panels, blocks, stripes, a quarter of a block]"""
    values = weights.read(matrix.values, start, stop)
    if matrix.bits == 4 and isa == "neon-i8mm":
        eights = _by_panel(unpack_nibbles(values).view(np.uint64)).swapaxes(1, 2)
        fours = eights.reshape(len(eights), -1, _STRIPES, LANES // 4, 2, 2)
        bytes_: NDArray[np.uint64] = fours[..., 0, :] | fours[..., 1, :] << np.uint64(4)
        return bytes_.reshape(*bytes_.shape[:3], -1)
    if matrix.bits == 8:
        # Only NEON takes signed weights. The others get each + 128.
        values = values.view(np.uint8) ^ (0 if isa.startswith("neon") else 0x80)
        values = values.view(np.int64 if isa == "neon-i8mm" else np.int32)
    elif matrix.bits == 4:
        nibbles = unpack_nibbles(values).reshape(len(values), -1, 2, 4)
        words = nibbles[:, :, 0] | nibbles[:, :, 1] << 4
        values = words.reshape(len(values), -1).view(np.int32)
    else:
        values = values[:, : matrix.inputs + -matrix.inputs % _BLOCK]
    lanes_last = _by_panel(values).swapaxes(1, 2)
    quarter = _BLOCK // _STRIPES * LANES * matrix.bits // 8 // values.itemsize
    return lanes_last.reshape(len(lanes_last), -1, _STRIPES, quarter)


def _headers(matrix: Matrix, weights: WeightFile, start: int, stop: int) -> NDArray[Any]:
    """[panels, groups, scales then offsets, LANES]"""
    rows = np.stack([weights.read(tensor, start, stop) for tensor in matrix.tensors[1:]], axis=-1)
    return _by_panel(rows).transpose(0, 2, 3, 1)
