"""This machine's name, cores and memory, within the limits of the process's cgroup."""

import contextlib
import ctypes
import math
import mmap
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from edgespec.device.system_files import read_value, system_root
from edgespec.errors import TooLittleMemoryError
from edgespec.storage.disk import format_bytes

ROOT = Path("/")

# A step's phases have some dozens of tasks each, so further threads would mostly wait.
_MOST_DEFAULT_THREADS = 16


def device_name(root: Path | None = None, otherwise: str | None = None) -> str:
    """The board if it has a device tree, as a Jetson does; otherwise the CPU."""
    root = root or system_root()
    board = read_value(root / "proc/device-tree/model")
    cpu = re.search(r"^model name\s*:\s*(.+)$", read_value(root / "proc/cpuinfo"), re.MULTILINE)
    return board or (cpu.group(1) if cpu else otherwise or platform.machine())


def has_nvidia_card(root: Path = ROOT) -> bool:
    """Also if its driver does not load, as after a kernel upgrade."""
    cards = (
        read_value(device / "vendor") == "0x10de"
        and read_value(device / "class").startswith("0x03")
        for device in root.glob("sys/bus/pci/devices/*")
    )
    return has_nvidia_gpu(root) or (not _hides_gpus() and any(cards))


def has_nvidia_gpu(root: Path = ROOT) -> bool:
    """Not if the user has hidden them all from CUDA."""
    if _hides_gpus():
        return False
    # A desktop's driver, JetPack, and the driver that Windows lends to WSL.
    signs = ("dev/nvidiactl", "etc/nv_tegra_release", "usr/lib/wsl/lib/libcuda.so.1")
    return any((root / name).exists() for name in signs)


def _hides_gpus() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def default_threads(root: Path = ROOT) -> int:
    """No more than the quota allows: further threads would only spend it on spinning."""
    limits = [len(os.sched_getaffinity(0)), _MOST_DEFAULT_THREADS]
    for group in _cgroups(root, "cpu"):
        version_1 = (
            f"{read_value(group / 'cpu.cfs_quota_us')} {read_value(group / 'cpu.cfs_period_us')}"
        )
        if quota := re.fullmatch(r"(\d+) (\d+)", read_value(group / "cpu.max") or version_1):
            limits.append(math.floor(int(quota[1]) / int(quota[2])))
    return max(1, min(limits))


def available_memory(root: Path = ROOT) -> int:
    """MemAvailable, not MemFree: page cache is given back on demand, in a cgroup too."""
    limits = [int(psutil.virtual_memory().available)]
    for group in _cgroups(root, "memory"):
        limit = read_value(group / "memory.max") or read_value(group / "memory.limit_in_bytes")
        held = re.search(
            r"^(?:anon|total_rss) (\d+)$", read_value(group / "memory.stat"), re.MULTILINE
        )
        if limit.isdigit():
            limits.append(max(0, int(limit) - (int(held[1]) if held else 0)))
    return min(limits)


def total_memory() -> int:
    return int(psutil.virtual_memory().total)


def process_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def release_free_memory() -> None:
    """glibc keeps what was freed in the middle of its heap, such as 27 MB of a parsed tokenizer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def drop_page_cache(path: Path, length: int = 0) -> None:
    """Of a file's first `length` bytes, or of all."""
    with path.open("rb") as file:
        # Dirty pages would stay. A read-only file system has none, and may refuse this.
        with contextlib.suppress(OSError):
            os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, length, os.POSIX_FADV_DONTNEED)


def reclaim_page_cache(size: int) -> None:
    """Frees `size` bytes, if they are available, by taking them for a moment. It needs no root."""
    if size < available_memory():
        mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE).close()


def require_memory(needed: int, purpose: str, remedy: str) -> None:
    available = available_memory()
    if needed > available:
        raise TooLittleMemoryError(
            f"{purpose} need {format_bytes(needed)} of memory, but only "
            f"{format_bytes(available)} is available; close other programs, or {remedy}."
        )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup and those above it, whose limits all apply."""
    for line in read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder
