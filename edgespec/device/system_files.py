"""Reading /sys, /proc and /etc, or a captured copy of them."""

import os
from pathlib import Path

#: For containers that have the host's files mounted elsewhere.
SYSROOT_VARIABLE = "EDGESPEC_SYSROOT"


def system_root() -> Path:
    return Path(os.environ.get(SYSROOT_VARIABLE) or "/")


def read_value(path: Path) -> str:
    """Empty if it cannot be read. Python's buffered files fail oddly on a sensor that is asleep."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, 1 << 20).decode(errors="replace").strip("\0 \t\r\n")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    try:
        return int(read_value(path))
    except ValueError:
        return None


def find(root: Path, *patterns: str) -> list[Path]:
    """Each file once, though sysfs links to it from several places."""
    found = {path.resolve(): path for pattern in patterns for path in sorted(root.glob(pattern))}
    return list(found.values())
