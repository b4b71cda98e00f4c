"""The forms in which a picture may be given."""

import base64
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgespec.bundle.vision import MOST_ASPECT_RATIO
from edgespec.errors import ImageError
from edgespec.storage.disk import format_bytes
from edgespec.storage.paths import user_path

#: A file's contents, or pixels.
Source = bytes | Image.Image

MOST_PIXELS = 64_000_000
MOST_FILE_BYTES = 256 * 10**6
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Unquoting takes over 200 bytes for each escape, so it gets pieces that end before one.
_PIECE = re.compile(r".{1,16384}[^%]*", re.DOTALL)


def source_of(given: object, name: str) -> Source:
    """A string is never a path, since a message may come from anyone."""
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if isinstance(given, str):
        return _from_url(given, name)
    if isinstance(given, os.PathLike):
        return read_file(user_path(given))
    if isinstance(given, np.ndarray):
        return _from_array(given, name)
    if isinstance(given, Image.Image):
        return given
    raise ImageError(
        f"{name} is of type {type(given).__name__}; give a Pillow image, a NumPy array, a path, "
        "a file's bytes or a data URL."
    )


def check_size(width: int, height: int, name: str) -> None:
    size = f"{name} has {width}x{height} pixels"
    if width * height > MOST_PIXELS:
        raise ImageError(f"{size}, and the limit is {MOST_PIXELS:,}; scale it down.")
    if not (width and height):
        raise ImageError(f"{size}; give one that is not empty.")
    if max(width, height) > MOST_ASPECT_RATIO * min(width, height):
        raise ImageError(
            f"{size}, so one side is over {MOST_ASPECT_RATIO} times the other; crop it."
        )


def read_file(path: Path) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= MOST_FILE_BYTES and (piece := file.read(1 << 20)):
                data += piece
    except OSError as error:
        raise ImageError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    if len(data) > MOST_FILE_BYTES:
        raise ImageError(f"{path} has over {format_bytes(MOST_FILE_BYTES)}; give a smaller image.")
    return bytes(data)


def _from_url(url: str, name: str) -> bytes:
    header, comma, payload = url.strip().partition(",")
    if not (comma and header[:5].lower() == "data:"):
        raise ImageError(
            f"{name} is no data URL, and neither paths nor addresses are opened; "
            "give it as data:image/jpeg;base64,..."
        )
    try:
        data = b"".join(map(unquote_to_bytes, _PIECE.findall(payload)))
        if header.lower().rstrip().endswith(";base64"):
            # Clients leave out the padding, and too much of it does no harm.
            return base64.b64decode(data.translate(_URL_SAFE) + b"==")
    except ValueError as error:
        raise ImageError(f"{name} is not valid base64; encode the whole file again.") from error
    return data


def _from_array(array: NDArray[Any], name: str) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        raise ImageError(
            f"{name} has the shape {array.shape}; give rows, columns, and 1, 3 or 4 channels."
        )
    check_size(array.shape[1], array.shape[0], name)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if (kind, size) == ("u", 2):
        array = array >> 8
    elif kind == "b" or (kind == "f" and array.min() >= 0 and array.max() <= 1):
        array = np.rint(array.astype(np.float32) * 255)
    elif (kind, size) != ("u", 1):
        raise ImageError(
            f"{name} has values of type {array.dtype}; give uint8, uint16, or floats from 0 to 1."
        )
    return Image.fromarray(array.astype(np.uint8))
