"""Reads packed weights into huge pages, which stream faster than a mapped file does."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.build_files import BuildFiles

_HUGE_PAGE = 2 << 20


def load_weights(files: BuildFiles, name: str) -> NDArray[np.uint8]:
    weights = _allocate(files.size(name))
    for _ in files.stream(name, lambda offset, length: weights[offset : offset + length].data):
        pass
    return weights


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
