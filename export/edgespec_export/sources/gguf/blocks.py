"""The integers in ggml's blocks, for the types whose groups of 32 the bundle can hold."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from edgespec_export.sources.quantised import Quantised

Bytes = NDArray[np.uint8]
#: Values, scales and offsets, each with one row per block.
Unpacked = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]

FLOAT_KINDS = (Kind.F32, Kind.F16, Kind.BF16)
GROUP_SIZE = 32


def dequantise(data: Bytes, kind: Kind) -> torch.Tensor:
    """`data` has a row's bytes on its last axis."""
    if kind in FLOAT_KINDS:
        types = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
        return torch.from_numpy(data).view(types[kind])
    return torch.from_numpy(gguf.dequantize(data, kind))


def can_dequantise(kind: Kind) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def has_nibbles(kind: Kind) -> bool:
    return kind in _KINDS and _KINDS[kind][0] == 4


def integers(data: Bytes, kind: Kind) -> Quantised | None:
    if kind not in _KINDS:
        return None
    bits, zero, unpack = _KINDS[kind]
    values, scales, offsets = (
        None if array is None else torch.from_numpy(array.reshape(*data.shape[:-1], -1))
        for array in unpack(data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))
    )
    assert scales is not None
    zeros = torch.tensor(float(zero)).expand(scales.shape)
    return Quantised(bits, GROUP_SIZE, values, scales, zeros, offsets)


def _half(blocks: Bytes, at: int) -> NDArray[np.float32]:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _nibbles(runs: Bytes) -> Bytes:
    """Of each run of bytes, first the low halves and then the high ones."""
    return np.concatenate([runs & 15, runs >> 4], axis=-1)


def _q4_0(blocks: Bytes) -> Unpacked:
    return _nibbles(blocks[:, 2:]), _half(blocks, 0), None


def _q4_1(blocks: Bytes) -> Unpacked:
    return _nibbles(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Bytes) -> Unpacked:
    fifth_bits = np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little")
    return _nibbles(blocks[:, 6:]) | fifth_bits << 4, _half(blocks, 0), None


def _q8_0(blocks: Bytes) -> Unpacked:
    return blocks[:, 2:] ^ 128, _half(blocks, 0), None


def _q4_k(blocks: Bytes) -> Unpacked:
    scales, minima = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    values = _nibbles(blocks[:, 16:].reshape(-1, 4, 32))
    return values, _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _looked_up(runs: Bytes, table: tuple[int, ...]) -> Bytes:
    return np.take((np.array(table) + 128).astype(np.uint8), _nibbles(runs))


def _iq4_nl(blocks: Bytes) -> Unpacked:
    return _looked_up(blocks[:, 2:], gguf.quants.IQ4_NL.kvalues), _half(blocks, 0), None


#: Bits, the zero, and how to unpack. IQ4_NL's nibbles pick from 16 values of int8.
_KINDS: dict[Kind, tuple[int, int, Callable[[Bytes], Unpacked]]] = {
    Kind.Q4_0: (4, 8, _q4_0),
    Kind.Q4_1: (4, 0, _q4_1),
    Kind.Q4_K: (4, 0, _q4_k),
    Kind.Q5_0: (5, 16, _q5_0),
    Kind.Q8_0: (8, 128, _q8_0),
    Kind.IQ4_NL: (8, 128, _iq4_nl),
}
