"""Which Jetson this is, and its power mode."""

import re
from dataclasses import dataclass
from pathlib import Path

from edgespec.device.system_files import read_value

DLA_PACKAGE = "nvidia-l4t-dla-compiler"

_MODULES = {
    "p3701-0004": "AGX Orin 32GB",
    "p3701-0005": "AGX Orin 64GB",
    "p3701": "AGX Orin",
    "p3767-0000": "Orin NX",
    "p3767-0001": "Orin NX",
    "p3767-0003": "Orin Nano",
    "p3767-0004": "Orin Nano",
    "p3767-0005": "Orin Nano",
    "p3834": "AGX Thor",
}
# By the longest part of the module's number that is listed.
_MULTIPROCESSORS = {"p3701-0004": 14, "p3701": 16, "p3767-0004": 4, "p3767": 8, "p3834-0008": 20}
# By the start of the L4T release. 6.1 and 6.2 share 36.4, up to the third number.
_JETPACKS = {
    "36.4.0": "6.1",
    "36.4.2": "6.1",
    "36.4": "6.2",
    "36.5": "6.2",
    "38.2": "7.0",
    "38.4": "7.1",
    "39.2": "7.2",
}


@dataclass(frozen=True)
class Board:
    """None where a file is hidden, or says something unknown."""

    model: str | None
    module: str | None
    l4t: str | None
    jetpack: str | None
    power_mode: str | None

    @property
    def needs_dla_compiler(self) -> bool:
        """JetPack 6's TensorRT links to it, but its packages do not ask for it. 7 has none."""
        return (self.l4t or "").startswith("36.")


def read_board(root: Path) -> Board | None:
    """None on anything but a Jetson."""
    tree = root / "proc/device-tree"
    compatible = read_value(tree / "compatible")
    release = read_value(root / "etc/nv_tegra_release")
    if not release and "nvidia,tegra" not in compatible:
        return None
    numbers = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", release)
    l4t = ".".join(numbers.groups()) if numbers else None
    return Board(
        model=read_value(tree / "model") or None,
        module=next((name for part, name in _MODULES.items() if part in compatible), None),
        l4t=l4t,
        jetpack=next((v for k, v in _JETPACKS.items() if f"{l4t}.".startswith(f"{k}.")), None),
        power_mode=power_mode(root),
    )


def module_multiprocessors(root: Path) -> int | None:
    """Of the GPU, whether or not the power mode has them all on."""
    compatible = read_value(root / "proc/device-tree/compatible")
    return next((count for part, count in _MULTIPROCESSORS.items() if part in compatible), None)


def power_mode(root: Path) -> str | None:
    """By name, since one number means different modes on different boards."""
    status = re.search(r"pmode:(\d{1,9})", read_value(root / "var/lib/nvpmodel/status"))
    if not status:
        return None
    number = int(status[1])
    definition = rf"^\s*<\s*POWER_MODEL\s+ID={number}\s+NAME=(\S+?)\s*>"
    name = re.search(definition, read_value(root / "etc/nvpmodel.conf"), re.MULTILINE)
    return name[1] if name else f"mode {number}"
