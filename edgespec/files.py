"""Where edgespec keeps things, and how it writes them so that a power cut loses nothing."""

import codecs
import contextlib
import ctypes
import errno
import fcntl
import glob
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from edgespec.errors import DataError, ResourceError
from edgespec.typed_json import parse_json

logger = logging.getLogger(__name__)

#: Of a prompt, a schema, a configuration or a file of questions.
MOST_TEXT_BYTES = 100 * 10**6

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def cache_home() -> Path:
    return _xdg_home("XDG_CACHE_HOME", ".cache")


def state_home() -> Path:
    return _xdg_home("XDG_STATE_HOME", ".local/state")


def _xdg_home(variable: str, default: str) -> Path:
    home = Path(os.environ.get(variable, ""))
    return (home if home.is_absolute() else Path.home() / default) / "edgespec"


def user_path(given: str | os.PathLike[str]) -> Path:
    """Path.expanduser() would raise for a user who does not exist."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None and not Path(name).exists()


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def read_cached_json(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return parse_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_cached_json(path: Path, value: object) -> None:
    """For what can be computed again: a read-only cache costs time, but stops nothing."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(json.dumps(value))
        scratch.replace(path)


def decode_text(data: bytes) -> str:
    """The same text, whether it was echoed or saved on Windows. Raises ValueError if it is none."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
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


@contextlib.contextmanager
def replacing_file(target: Path, remedy: str = "choose another --output") -> Iterator[IO[bytes]]:
    """The file takes the place of `target` if the block succeeds."""
    scratch = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        _remove_abandoned_scratch(target)
        with scratch.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            scratch.replace(target)
    except OSError as error:
        raise ResourceError(
            f"Cannot write {target} ({error.strerror}); check it, or {remedy}."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _remove_abandoned_scratch(target: Path) -> None:
    """A writer that was killed no longer holds the lock on its file."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.*"):
        if path.name.removeprefix(f".{target.name}.").isdecimal():
            with contextlib.suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def require_disk(folder: Path, needed: int, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ResourceError(
            f"The disk that holds {folder.parent} has {format_bytes(free)} free, "
            f"but {format_bytes(needed)} are needed; free some space or {remedy}."
        )


@contextlib.contextmanager
def replacing_folder(target: Path, remedy: str) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `target` if the block succeeds.

    Writers of one target take turns, and each clears away what a killed one left.
    """
    staging = target.with_name(f".{target.name}.partial")
    try:
        with _locked_empty_folder(staging):
            try:
                yield staging
                for path in [*staging.rglob("*"), staging]:
                    _sync(path)
                _move_over(staging, target)
            except BaseException:
                shutil.rmtree(staging, ignore_errors=True)
                raise
            _sync(target.parent)
    except BrokenPipeError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "free some disk space" if full else f"check the permissions of {target.parent}"
        raise ResourceError(
            f"Cannot write {target} ({error.strerror or error}); {advice} or {remedy}."
        ) from error


@contextlib.contextmanager
def _locked_empty_folder(folder: Path) -> Iterator[None]:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("Waiting for another process that is writing %s.", folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The holder before us may have moved the folder into place.
            if folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat()):
                for leftover in folder.iterdir():
                    is_folder = leftover.is_dir() and not leftover.is_symlink()
                    (shutil.rmtree if is_folder else os.unlink)(leftover)
                yield
                return
        finally:
            os.close(descriptor)


def _move_over(source: Path, target: Path) -> None:
    if not target.exists():
        source.rename(target)
        return
    earlier = target.with_name(f".{target.name}.earlier")
    shutil.rmtree(earlier, ignore_errors=True)
    # Locked, so that a waiting writer does not take the old folder for an empty one of its own.
    descriptor = os.open(target, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if _exchange(source, target):
            source.rename(earlier)
        else:
            target.rename(earlier)
            try:
                source.rename(target)
            except BaseException:
                earlier.rename(target)
                raise
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        os.close(descriptor)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step. Some file systems, such as NFS, cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
