"""NVIDIA's cuda-bindings, which report failure by a status and load their libraries lazily."""

import importlib
from typing import Any

from edgespec.errors import BackendError, first_line

CUDA_12_REMEDY = (
    "upgrade the driver, or run `pip uninstall nvidia-cuda-nvrtc`, `pip install "
    "'cuda-bindings==12.*'` and, except on a Jetson, `pip install nvidia-cuda-nvrtc-cu12`"
)


def import_bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise BackendError(
            f"The GPU backends need cuda-bindings ({first_line(error)}); "
            "run `pip install '.[cuda]'` in edgespec's folder, or '.[tensorrt]' for both backends."
        ) from error


def bindings_major() -> int:
    return int(import_bindings("driver").CUDA_VERSION) // 1000
