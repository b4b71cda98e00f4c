"""This machine's name, cores and memory, within the limits of the process's cgroup."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from edgespec.errors import ResourceError
from edgespec.files import format_bytes

ROOT = Path("/")

# A step's phases have some dozens of tasks each, so further threads would mostly wait.
_MOST_DEFAULT_THREADS = 16


def device_name(root: Path = ROOT) -> str:
    """The board if it has a device tree, as a Jetson does; otherwise the CPU."""
    board = _read(root / "proc/device-tree/model").rstrip("\0")
    cpu = re.search(r"^model name\s*:\s*(.+)$", _read(root / "proc/cpuinfo"), re.MULTILINE)
    return board or (cpu.group(1) if cpu else platform.machine())


def has_nvidia_gpu(root: Path = ROOT) -> bool:
    """Not if the user has hidden them all from CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A desktop's driver, JetPack, and the driver that Windows lends to WSL.
    signs = ("dev/nvidiactl", "etc/nv_tegra_release", "usr/lib/wsl/lib/libcuda.so.1")
    return any((root / name).exists() for name in signs)


def default_threads(root: Path = ROOT) -> int:
    """No more than the quota allows: a throttled thread would stall all others at a barrier."""
    limits = [len(os.sched_getaffinity(0)), _MOST_DEFAULT_THREADS]
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) (\d+)", _read(group / "cpu.max") or version_1):
            limits.append(math.floor(int(quota[1]) / int(quota[2])))
    return max(1, min(limits))


def available_memory(root: Path = ROOT) -> int:
    """MemAvailable, not MemFree: page cache is given back on demand, in a cgroup too."""
    limits = [int(psutil.virtual_memory().available)]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        held = re.search(r"^(?:anon|total_rss) (\d+)$", _read(group / "memory.stat"), re.MULTILINE)
        if limit.isdigit():
            limits.append(max(0, int(limit) - (int(held[1]) if held else 0)))
    return min(limits)


def require_memory(needed: int, purpose: str, remedy: str) -> None:
    available = available_memory()
    if needed > available:
        raise ResourceError(
            f"{purpose} need {format_bytes(needed)} of memory, but only "
            f"{format_bytes(available)} is available; close other programs, or {remedy}."
        )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup and those above it, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
