"""Loading onnxruntime, choosing its provider, and making sure that a session really uses it."""

import contextlib
import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgespec.backends.builder import MEMORY_REMEDY
from edgespec.device.host import has_nvidia_gpu
from edgespec.errors import BackendError, EdgespecError, TooLittleMemoryError, first_line

logger = logging.getLogger(__name__)

PROVIDER_VARIABLE = "EDGESPEC_ORT_PROVIDER"

_NAMES = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# TF32 would round the operands of every product to 10 bits.
_OPTIONS = {"cpu": {}, "cuda": {"use_tf32": "0"}}
_GPU_REMEDY = "install onnxruntime-gpu in place of onnxruntime"
_OUT_OF_MEMORY = re.compile("failed to allocate|out of memory|alloc_failed|bad.alloc", re.I)
_SESSION_SETTINGS = {
    # Packing would copy the weights out of the mapped file, a tied table included.
    "session.disable_prepacking": "1",
    # The arena grows by powers of two, which suits only temporaries.
    "session.use_device_allocator_for_initializers": "1",
    "session.force_spinning_stop": "1",
}


class Provider:
    def __init__(self, device: str | None = None) -> None:
        self._library = _import_library()
        self.version: str = self._library.__version__
        #: `cpu` or `cuda`, which is also onnxruntime's name for the memory.
        self.device = device or _choose_device(
            _NAMES["cuda"] in self._library.get_available_providers()
        )
        self.name = _NAMES[self.device]
        # From 1.21 on, this finds a CUDA and a cuDNN that came from pip. It prints what it misses.
        if self.device == "cuda" and hasattr(self._library, "preload_dlls"):
            with contextlib.redirect_stdout(sys.stderr):
                self._library.preload_dlls()

    def open_session(self, model: Path, threads: int, *, optimise: bool = False) -> Any:
        """With `optimise`, it may fuse nodes and pack the weights, as suits an encoder."""
        library = self._library
        options = library.SessionOptions()
        options.intra_op_num_threads = threads
        # Constant folding would expand the weights for good, and fusions change the arithmetic.
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The order of the file. The default one expands all matrices before it uses the first.
        options.execution_order = library.ExecutionOrder.PRIORITY_BASED
        # A pattern is kept for each shape of the inputs, and every step has a new one.
        options.enable_mem_pattern = False
        for key, value in _SESSION_SETTINGS.items():
            if not (optimise and key == "session.disable_prepacking"):
                options.add_session_config_entry(key, value)
        if optimise:
            options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        # Where CUDA raises an error, onnxruntime prints it and tries again without.
        with self.explaining_errors(), contextlib.redirect_stdout(sys.stderr):
            providers = [(self.name, _OPTIONS[self.device])]
            session = library.InferenceSession(str(model), options, providers=providers)
        if self.name not in session.get_providers():
            raise BackendError(
                "onnxruntime could not start its CUDA provider; install the NVIDIA driver, CUDA "
                f"and cuDNN that onnxruntime-gpu {self.version} needs, or set "
                f"{PROVIDER_VARIABLE}=cpu."
            )
        return session

    def allocate(self, shape: list[int], dtype: type) -> Any:
        """An OrtValue on the device, not initialised."""
        with self.explaining_errors():
            return self._library.OrtValue.ortvalue_from_shape_and_type(shape, dtype, self.device, 0)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library's errors have no narrower base
            raise self._explanation(error) from error

    def _explanation(self, error: Exception) -> EdgespecError:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            return TooLittleMemoryError(
                f"onnxruntime's {self.name} ran out of memory; {MEMORY_REMEDY}."
            )
        return BackendError(
            f"onnxruntime {self.version} failed on its {self.name} ({first_line(error)}); "
            "try another release of it, or another --backend."
        )


def _import_library() -> Any:
    # Recent releases report to Microsoft by default, and only this stops them from the start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        cause = "is not installed"
        if not isinstance(error, ModuleNotFoundError) or error.name != "onnxruntime":
            cause = f"does not load ({first_line(error)})"
        raise BackendError(
            f"The onnxruntime package {cause}; "
            "run `pip install '.[onnxruntime]'` in edgespec's folder."
        ) from error


def _choose_device(offers_cuda: bool) -> str:
    asked = os.environ.get(PROVIDER_VARIABLE, "").strip().lower()
    if asked in ("", "auto"):
        if not offers_cuda and has_nvidia_gpu():
            logger.warning(
                "This machine's GPU is NOT USED, because this onnxruntime has no CUDA provider; "
                "%s, or set %s=cpu to accept the CPU.",
                _GPU_REMEDY,
                PROVIDER_VARIABLE,
            )
        return "cuda" if offers_cuda else "cpu"
    if asked not in _NAMES:
        raise BackendError(
            f"{PROVIDER_VARIABLE} asks for {asked!r}, which is no provider; "
            f"unset it or choose from {', '.join(_NAMES)}."
        )
    if asked == "cuda" and not offers_cuda:
        raise BackendError(
            f"{PROVIDER_VARIABLE} asks for cuda, but this onnxruntime has no CUDA provider; "
            f"{_GPU_REMEDY}, or unset the variable."
        )
    return asked
