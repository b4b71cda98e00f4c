"""A target's KV cache and its draft head's, saved and restored as one."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend


class JointCache:
    """Each must hold at least the tokens that are asked of it. Only the first may be recurrent."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends

    def kv_block_bytes(self) -> int:
        return sum(backend.kv_block_bytes() for backend in self._backends)

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        for backend, part in self._parts(to):
            backend.save_kv_block(kv_block, part)

    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        for backend, part in self._parts(saved):
            backend.restore_kv_block(length, part)

    def rewind(self, length: int) -> int:
        for backend in self._backends:
            length = backend.rewind(length)
        return length

    def snapshot_bytes(self) -> int:
        return self._backends[0].snapshot_bytes()

    def save_snapshot(self, to: NDArray[np.uint8]) -> None:
        self._backends[0].save_snapshot(to)

    def restore_snapshot(self, length: int, saved: NDArray[np.uint8]) -> None:
        self._backends[0].restore_snapshot(length, saved)
        self.rewind(length)

    def _parts(self, memory: NDArray[np.uint8]) -> Iterator[tuple[Backend, NDArray[np.uint8]]]:
        ends = itertools.accumulate(backend.kv_block_bytes() for backend in self._backends)
        return zip(self._backends, np.split(memory, list(ends)), strict=False)
