"""Fast, exact speculative decoding of language models."""

from edgespec.decoding.answer import Chunk, Result
from edgespec.errors import (
    BackendError,
    BundleError,
    EdgespecError,
    ExportError,
    OptionError,
    PromptError,
    ResourceError,
)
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
