"""Allocating device memory. On a Jetson that can fail although enough is available."""

import contextlib
import functools
from collections.abc import Callable

from edgespec.backends.builder import MEMORY_REMEDY
from edgespec.backends.cuda.bindings import import_bindings
from edgespec.backends.cuda.driver import Gpu, call
from edgespec.device.host import reclaim_page_cache
from edgespec.errors import TooLittleMemoryError
from edgespec.storage.disk import format_bytes

DROP_CACHES = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches"
_LARGEST_PIECE = 256 << 20

OnClose = Callable[[Callable[[], object]], None]


def allocate(gpu: Gpu, size: int, on_close: OnClose) -> int:
    attempts = [_at_once, _after_reclaiming, _in_pieces] if gpu.integrated else [_at_once]
    for attempt in attempts:
        with contextlib.suppress(TooLittleMemoryError):
            return attempt(size, on_close)
    jetson = f"free the page cache with `{DROP_CACHES}`, " if gpu.integrated else ""
    raise TooLittleMemoryError(
        f"The GPU's memory ran out, with {format_bytes(size)} still to allocate; close other "
        f"programs, {jetson}{MEMORY_REMEDY}."
    )


def _at_once(size: int, on_close: OnClose) -> int:
    address = call("cuMemAlloc", size)
    on_close(functools.partial(import_bindings("driver").cuMemFree, address))
    return int(address)


def _after_reclaiming(size: int, on_close: OnClose) -> int:
    """NvMap fails rather than take memory from the page cache."""
    reclaim_page_cache(size)
    return _at_once(size, on_close)


def _in_pieces(size: int, on_close: OnClose) -> int:
    """Some L4T releases refuse large allocations. Pieces still make one range of addresses."""
    driver = import_bindings("driver")
    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    on_device = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.type = access.location.type = on_device
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    granule = call("cuMemGetAllocationGranularity", properties, least)
    size += -size % granule

    with contextlib.ExitStack() as undo:
        # No more than is needed: an Orin cannot reserve 32 GB.
        start = int(call("cuMemAddressReserve", size, 0, 0, 0))
        undo.callback(driver.cuMemAddressFree, start, size)
        done, piece = 0, _LARGEST_PIECE
        while done < size:
            piece = min(piece, size - done)
            try:
                handle = call("cuMemCreate", piece, properties, 0)
            except TooLittleMemoryError:
                piece = piece // granule // 2 * granule
                if not piece:
                    raise
                continue
            undo.callback(driver.cuMemRelease, handle)
            call("cuMemMap", start + done, piece, 0, handle, 0)
            undo.callback(driver.cuMemUnmap, start + done, piece)
            done += piece
        call("cuMemSetAccess", start, size, [access], 1)
        on_close(undo.pop_all().close)
    return start
