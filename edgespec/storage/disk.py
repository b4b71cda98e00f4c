"""Sizes, checksums and free space."""

import hashlib
import shutil
from pathlib import Path

from edgespec.errors import ResourceError


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    if count >= 1e6:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e3:.0f} kB" if count >= 1e3 else f"{count:.0f} B"


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def require_disk(folder: Path, needed: int, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ResourceError(
            f"The disk that holds {folder.parent} has {format_bytes(free)} free, "
            f"but {format_bytes(needed)} are needed; free some space or {remedy}."
        )
