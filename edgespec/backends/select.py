"""Choosing a backend by name."""

import importlib
import logging
from collections.abc import Callable

from edgespec.backends.builder import Builder
from edgespec.device.host import has_nvidia_card, has_nvidia_gpu
from edgespec.errors import BackendError, OptionError

logger = logging.getLogger(__name__)

# Imported only when chosen: each needs libraries that the others do not.
_BUILDERS = {
    "tensorrt": "TensorRtBuilder",
    "cuda": "CudaBuilder",
    "cpu": "CpuBuilder",
    "onnxruntime": "OnnxRuntimeBuilder",
}
BACKENDS = ("auto", *_BUILDERS)
#: Those that run our CUDA kernels.
GPU_BACKENDS = ("tensorrt", "cuda")


def check_backend(name: object) -> None:
    if name not in BACKENDS:
        raise OptionError(f"There is no backend {name!r}; choose from {', '.join(BACKENDS)}.")


def choose_builder(name: str, threads: int) -> Builder:
    """A machine with a GPU gets the CPU only by asking for it."""
    check_backend(name)
    if name != "auto":
        return _builder(name, threads)
    if not has_nvidia_gpu():
        if has_nvidia_card():
            logger.warning("This machine's GPU is NOT USED, since its driver is not loaded.")
        return _builder("cpu", threads)
    try:
        without_tensorrt = _builder("cuda", threads)
    except BackendError as error:
        raise BackendError(
            f"{str(error).rstrip('.')}, or pass --backend cpu to do without this machine's GPU."
        ) from error
    try:
        builder = _builder("tensorrt", threads)
    except BackendError as error:
        logger.warning("Using the cuda backend. %s", error)
        return without_tensorrt
    builder.fallback = without_tensorrt
    return builder


def require_tunable(name: str) -> Builder:
    builder = choose_builder(name, threads=1)
    if builder.name not in GPU_BACKENDS:
        raise OptionError(
            f"The {builder.name} backend has nothing to tune; tuning is for the cuda and tensorrt "
            "backends, on a machine with an NVIDIA GPU."
        )
    return builder


def _builder(name: str, threads: int) -> Builder:
    module = importlib.import_module(f"edgespec.backends.{name}.build")
    make: Callable[[int], Builder] = getattr(module, _BUILDERS[name])
    return make(threads)
