"""Fast, exact speculative decoding of language models."""

import importlib
from typing import TYPE_CHECKING, Any

from edgespec.errors import (
    BackendError,
    BundleError,
    DataError,
    EdgespecError,
    ExportError,
    ImageError,
    OptionError,
    PromptError,
    PromptTooLongError,
    ResourceError,
    SchemaError,
    SetupError,
)

if TYPE_CHECKING:
    from edgespec.decoding.results import Chunk, Result
    from edgespec.drafters.base import Drafter
    from edgespec.embeddings.embedder import Embedder
    from edgespec.loading import load, load_embedder
    from edgespec.model import Model
    from edgespec.tree import Predictions, Tree

__all__ = [
    "BackendError",
    "BundleError",
    "Chunk",
    "DataError",
    "Drafter",
    "EdgespecError",
    "Embedder",
    "ExportError",
    "ImageError",
    "Model",
    "OptionError",
    "Predictions",
    "PromptError",
    "PromptTooLongError",
    "ResourceError",
    "Result",
    "SchemaError",
    "SetupError",
    "Tree",
    "load",
    "load_embedder",
]

# Imported at first use, so that the command line can catch Ctrl-C from its first moment.
_MODULES = {
    "Chunk": "decoding.results",
    "Result": "decoding.results",
    "Drafter": "drafters.base",
    "Predictions": "tree",
    "Tree": "tree",
    "Model": "model",
    "load": "loading",
    "Embedder": "embeddings.embedder",
    "load_embedder": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'edgespec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"edgespec.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
