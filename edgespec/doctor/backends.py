"""Which backends work: by opening them here, or by the files of a captured tree."""

from pathlib import Path

from edgespec.backends.select import BACKENDS, choose_builder
from edgespec.device.board import DLA_PACKAGE, Board
from edgespec.doctor.findings import BackendState, Problem
from edgespec.errors import EdgespecError

# What each part of JetPack leaves on the disk, and the package that brings it.
_CUDA = (
    ("CUDA's driver", ("usr/lib/*/libcuda.so*", "usr/lib/*/*/libcuda.so*"), "nvidia-l4t-cuda"),
    ("NVRTC", ("usr/local/cuda*/lib64/libnvrtc.so*",), "nvidia-cuda"),
)
_TENSORRT = ("TensorRT", ("usr/lib/python3*/dist-packages/tensorrt",), "python3-libnvinfer")
_DLA = ("the DLA compiler", ("usr/lib/*/*/libnvdla_compiler.so*",), DLA_PACKAGE)
_UNTRIED = "Only the machine itself can tell."


def probe_backends() -> dict[str, BackendState]:
    return {name: _probe(name) for name in BACKENDS if name != "auto"}


def _probe(name: str) -> BackendState:
    try:
        builder = choose_builder(name, threads=1)
        builder.require_tools()
    except EdgespecError as error:
        problem = Problem.of(error)
        return BackendState(False, problem.what, problem.fix)
    return BackendState(True, builder.target)


def backends_in_tree(root: Path, board: Board | None) -> dict[str, BackendState]:
    states, dla = {}, [_DLA] if board and board.needs_dla_compiler else []
    for name, parts in (("tensorrt", (*_CUDA, _TENSORRT, *dla)), ("cuda", _CUDA)):
        missing = [part for part in parts if not any(any(root.glob(p)) for p in part[1])]
        names, packages = [part[0] for part in missing], [part[2] for part in missing]
        lacking = f"The tree lacks {' and '.join(names)}.", f"sudo apt install {' '.join(packages)}"
        states[name] = BackendState(False, *lacking) if missing else BackendState(None, _UNTRIED)
    return states | dict.fromkeys(("cpu", "onnxruntime"), BackendState(None, _UNTRIED))
