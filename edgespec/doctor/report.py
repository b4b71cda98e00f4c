"""The examination, and its text."""

import dataclasses
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgespec.device import host
from edgespec.device.board import Board, read_board
from edgespec.device.nvml import open_nvml
from edgespec.device.sensors import Reading, SysfsSensors
from edgespec.device.system_files import read_value, system_root
from edgespec.doctor.backends import backends_in_tree, probe_backends
from edgespec.doctor.findings import Problem
from edgespec.doctor.permissions import permission_problems
from edgespec.storage.disk import format_bytes

_SERVER_PACKAGES = ("fastapi", "uvicorn", "prometheus_client", "llguidance")
_SELFTEST = "edgespec selftest, to see whether it works"


def examine(sysroot: Path | None) -> dict[str, Any]:
    """With `sysroot`, nothing of this machine enters the report."""
    root, is_live = sysroot or system_root(), sysroot is None
    board = read_board(root)
    desktop_gpu = open_nvml(None) if is_live and not board else None
    reading = (desktop_gpu or SysfsSensors(root)).read()
    backends = probe_backends() if is_live else backends_in_tree(root, board)
    has_gpu = board is not None or host.has_nvidia_card(root)

    problems = [*_board_problems(board, reading)] if board else []
    if has_gpu:
        problems += permission_problems(root, is_live=is_live)
        broken = [backends[name] for name in ("cuda", "tensorrt") if backends[name].works is False]
        problems += [Problem(state.detail, state.fix or "") for state in broken[:1]]
    if is_live and not all(map(importlib.util.find_spec, _SERVER_PACKAGES)):
        problems.append(Problem("The server's packages are missing.", "pip install '.[serve]'"))
    memory = re.search(
        r"^MemAvailable:\s*(\d+) kB", read_value(root / "proc/meminfo"), re.MULTILINE
    )
    in_tree = 1024 * int(memory[1]) if memory else None
    return {
        "format_version": 1,
        "edgespec": importlib.metadata.version("edgespec"),
        "device": host.device_name(root, otherwise=None if is_live else "unknown"),
        "board": board and vars(board),
        "memory_available_bytes": host.available_memory() if is_live else in_tree,
        "sensors": dataclasses.asdict(reading),
        "backends": {name: vars(state) for name, state in backends.items()},
        "problems": [vars(problem) for problem in problems],
    }


def _board_problems(board: Board, reading: Reading) -> Iterator[Problem]:
    if board.module is None:
        yield Problem("This board is not known, or a container hides its device tree.", _SELFTEST)
    if board.jetpack is None:
        yield Problem(f"The L4T release ({board.l4t or 'hidden'}) is not a known one.", _SELFTEST)
    if reading.watts is None:
        yield Problem(
            "The total power cannot be read, so no energy is recorded.",
            "sudo modprobe ina3221; in a container, mount /sys",
        )
    if reading.throttled or reading.overcurrent_events:
        yield Problem(
            "Heat or over-current has cut the clocks.",
            "check the fan and the supply, or lower the mode with `sudo nvpmodel -m N`",
        )


def as_text(report: dict[str, Any]) -> str:
    board, sensors = report["board"] or {}, report["sensors"]
    memory, watts = report["memory_available_bytes"], sensors["watts"]
    clocks = {"GPU": sensors["gpu_hz"], "CPU": sensors["cpu_hz"]}
    facts = {"Device": report["device"]}
    if board:
        facts |= {"Module": board["module"], "JetPack": board["jetpack"], "L4T": board["l4t"]}
        facts["Power mode"] = board["power_mode"]
    facts |= {
        "Memory": None if memory is None else f"{format_bytes(memory)} available",
        "Power": None if watts is None else f"{watts:.2f} W ({sensors['power_scope']})",
        "Temperature": ", ".join(f"{k} {v:.1f} C" for k, v in sensors["celsius"].items()),
        "Clocks": ", ".join(f"{name} {hz / 1e6:.0f} MHz" for name, hz in clocks.items() if hz),
    }
    lines = [f"{name:<13}{value or 'not known'}" for name, value in facts.items()] + [""]
    for name, state in report["backends"].items():
        verdict = {True: "works", False: "does not work", None: "not tried"}[state["works"]]
        lines.append(f"{name:<13}{verdict}: {state['detail']}")
        lines += [f"{'':<13}Fix: {state['fix']}"] if state["fix"] else []
    lines.append("")
    lines += [f"Problem: {p['what']}\n    Fix: {p['fix']}" for p in report["problems"]]
    return "\n".join(lines if report["problems"] else [*lines, "No problem was found."])
