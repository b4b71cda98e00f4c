"""Choosing a backend by name."""

import logging

from edgespec.backends.base import Backend
from edgespec.backends.cpu.build import open_cpu_backend
from edgespec.bundle.reader import Bundle
from edgespec.device.host import has_nvidia_gpu
from edgespec.errors import BackendError, OptionError

logger = logging.getLogger(__name__)

_PLANNED = ("tensorrt", "cuda", "onnxruntime")


def resolve_backend(name: str) -> str:
    if name in _PLANNED:
        raise BackendError(f"This release has no {name} backend; use --backend cpu.")
    if name not in ("auto", "cpu"):
        raise OptionError(f"There is no backend {name!r}; choose auto or cpu.")
    if name == "auto" and has_nvidia_gpu():
        logger.warning(
            "This machine has an NVIDIA GPU, but this release runs only on the CPU; "
            "pass --backend cpu to silence this warning."
        )
    return "cpu"


def open_backend(
    name: str, bundle: Bundle, *, context: int, threads: int, rebuild: bool = False
) -> Backend:
    """`name` comes from `resolve_backend`. Builds first, unless a sound build is cached."""
    open_named = {"cpu": open_cpu_backend}[name]
    return open_named(bundle, context=context, threads=threads, rebuild=rebuild)
