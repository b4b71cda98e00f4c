"""Which Jetson this is, and its power mode."""

import re
from dataclasses import dataclass
from pathlib import Path

from edgespec.device.system_files import read_value

DLA_PACKAGE = "nvidia-l4t-dla-compiler"


@dataclass(frozen=True)
class Chip:
    capability: int
    #: Of each multiprocessor.
    shared_bytes: int
    #: Of its largest module.
    l2_bytes: int


@dataclass(frozen=True)
class Jetson:
    #: As `--board` takes it.
    id: str
    module: str
    #: In the device tree.
    parts: tuple[str, ...]
    chip: Chip
    multiprocessors: int
    #: MemTotal, which is what the firmware leaves to Linux.
    memory_bytes: int
    #: The data sheet's, in bytes per second. An Orin Nano has it only in Super mode.
    bandwidth: float


_ORIN, _THOR = Chip(87, 164 << 10, 4 << 20), Chip(110, 228 << 10, 32 << 20)
JETSONS = {
    jetson.id: jetson
    for jetson in (
        Jetson("orin-nano-4gb", "Orin Nano", ("p3767-0004",), _ORIN, 4, 3602 << 20, 51e9),
        Jetson(
            "orin-nano-8gb", "Orin Nano", ("p3767-0003", "p3767-0005"), _ORIN, 8, 7620 << 20, 102e9
        ),
        Jetson("orin-nx-8gb", "Orin NX", ("p3767-0001",), _ORIN, 8, 7620 << 20, 102.4e9),
        Jetson("orin-nx-16gb", "Orin NX", ("p3767-0000",), _ORIN, 8, 15656 << 20, 102.4e9),
        Jetson("agx-orin-32gb", "AGX Orin 32GB", ("p3701-0004",), _ORIN, 14, 30697 << 20, 204.8e9),
        Jetson("agx-orin-64gb", "AGX Orin 64GB", ("p3701-0005",), _ORIN, 16, 62841 << 20, 204.8e9),
        Jetson("agx-thor", "AGX Thor", ("p3834-0008",), _THOR, 20, 125772 << 20, 273e9),
    )
}
# What the first half of its number tells of any other module: its name and its multiprocessors.
_SERIES = {"p3701": ("AGX Orin", 16), "p3767": (None, 8), "p3834": ("AGX Thor", None)}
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
        module=_module(root)[0],
        l4t=l4t,
        jetpack=next((v for k, v in _JETPACKS.items() if f"{l4t}.".startswith(f"{k}.")), None),
        power_mode=power_mode(root),
    )


def module_multiprocessors(root: Path) -> int | None:
    """Of the GPU, whether or not the power mode has them all on."""
    return _module(root)[1]


def find_jetson(root: Path) -> Jetson | None:
    compatible = read_value(root / "proc/device-tree/compatible")
    return next((j for j in JETSONS.values() if any(p in compatible for p in j.parts)), None)


def _module(root: Path) -> tuple[str | None, int | None]:
    if jetson := find_jetson(root):
        return jetson.module, jetson.multiprocessors
    compatible = read_value(root / "proc/device-tree/compatible")
    return next((facts for part, facts in _SERIES.items() if part in compatible), (None, None))


def power_mode(root: Path) -> str | None:
    """By name, since one number means different modes on different boards."""
    status = re.search(r"pmode:(\d{1,9})", read_value(root / "var/lib/nvpmodel/status"))
    if not status:
        return None
    number = int(status[1])
    definition = rf"^\s*<\s*POWER_MODEL\s+ID={number}\s+NAME=(\S+?)\s*>"
    name = re.search(definition, read_value(root / "etc/nvpmodel.conf"), re.MULTILINE)
    return name[1] if name else f"mode {number}"
