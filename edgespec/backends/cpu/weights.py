"""Reads packed weights into huge pages, which stream faster than a mapped file does."""

import contextlib
import mmap
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20
_PIECE = 4 * _HUGE_PAGE
# Small enough to be checksummed while it is still in the core's own cache.
_READ = 256 << 10


def load_weights(path: Path, threads: int) -> tuple[NDArray[np.uint8], int]:
    """The file's bytes, and a checksum that does not depend on `threads`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        weights = _allocate(size)

        def read_piece(start: int) -> bytes:
            checksum = 0
            for offset in range(start, min(start + _PIECE, size), _READ):
                part = weights[offset : offset + _READ].data
                os.preadv(file.fileno(), [part], offset)
                checksum = zlib.crc32(part, checksum)
            return checksum.to_bytes(4, "little")

        with ThreadPoolExecutor(min(threads, 8)) as pool:
            checksums = b"".join(pool.map(read_piece, range(0, size, _PIECE)))
    return weights, zlib.crc32(checksums)


def _allocate(size: int) -> NDArray[np.uint8]:
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError from error
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + size]
