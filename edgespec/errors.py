"""Errors that a user can act on. Each message is one sentence with the cause and the remedy."""

import importlib
from typing import Any


class EdgespecError(Exception):
    """The base of all errors that edgespec raises on purpose."""


class OptionError(EdgespecError, ValueError):
    """An option is unknown or out of range."""


class PromptError(EdgespecError, ValueError):
    """A prompt is empty, too long or malformed."""


class PromptTooLongError(PromptError):
    """A prompt leaves no room for an answer."""


class ImageError(PromptError):
    """An image is damaged or beyond a limit, or the model takes none."""


class TooManyImagesError(ImageError, PromptTooLongError):
    """Dropping a chat's oldest turns could help."""


class SchemaError(OptionError):
    """A JSON schema is malformed, or cannot be enforced."""


class BundleError(EdgespecError):
    """A bundle is missing, damaged or from a newer release."""


class ExportError(EdgespecError):
    """A checkpoint cannot be read or is not supported."""


class DataError(EdgespecError):
    """A file of questions, text or drafter state is malformed, or is for another model."""


class BackendError(EdgespecError):
    """A backend cannot run, or computed something impossible."""


class InterruptedBuildError(BackendError):
    """A signal stopped a builder, which says nothing about the next attempt."""


class ResourceError(EdgespecError):
    """There is too little memory or disk, or a folder cannot be written."""


class TooLittleMemoryError(ResourceError):
    """Closing another program could help."""


class SetupError(EdgespecError):
    """A package or a program is missing, or installing failed."""


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"{needed_by} cannot work without {error.name or module}; "
            f"run `pip install '.[{extra}]'` in edgespec's folder."
        ) from error


def first_line(error: BaseException | str) -> str:
    """A library's message, cut down so that it fits inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__
