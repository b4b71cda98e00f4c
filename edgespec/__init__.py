"""Fast, exact speculative decoding of language models."""

import importlib
from typing import TYPE_CHECKING, Any

from edgespec.errors import (
    BackendError,
    BundleError,
    EdgespecError,
    ExportError,
    OptionError,
    PromptError,
    ResourceError,
)

if TYPE_CHECKING:
    from edgespec.decoding.answer import Chunk, Result
    from edgespec.loading import load
    from edgespec.model import Model

__all__ = [
    "BackendError",
    "BundleError",
    "Chunk",
    "EdgespecError",
    "ExportError",
    "Model",
    "OptionError",
    "PromptError",
    "ResourceError",
    "Result",
    "load",
]

# Imported at first use, so that the command line can catch Ctrl-C from its first moment.
_MODULES = {
    "Chunk": "decoding.answer",
    "Result": "decoding.answer",
    "Model": "model",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'edgespec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"edgespec.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
