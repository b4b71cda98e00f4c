"""Text files, as editors and shells save them."""

from pathlib import Path
from typing import IO

import webencodings

from edgespec.errors import DataError
from edgespec.storage.disk import format_bytes

#: Of a prompt, a schema, a configuration or a file of questions.
MOST_TEXT_BYTES = 100 * 10**6


def decode_text(data: bytes) -> str:
    """The same text, whether it was echoed or saved on Windows. Raises ValueError if it is none."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"is not UTF-8 text (see byte {error.start}, in line {line})") from error
    if "\0" in text:
        raise ValueError("has NUL bytes, so it is not text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_at_most(file: IO[bytes], most_bytes: int, name: object) -> bytes:
    """In pieces, since a pipe may never end, and one large read would reserve all of it."""
    data = bytearray()
    while len(data) <= most_bytes and (piece := file.read(1 << 20)):
        data += piece
    if len(data) > most_bytes:
        raise DataError(f"{name} has more than {format_bytes(most_bytes)}; give a shorter text.")
    return bytes(data)


def read_text(path: Path, most_bytes: int = MOST_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(read_at_most(file, most_bytes, path))
    except OSError as error:
        raise DataError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    except ValueError as error:
        raise DataError(f"{path} {error}; save it as UTF-8.") from error
