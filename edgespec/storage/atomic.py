"""Replacing files and folders so that a power cut loses nothing."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from boltons.fileutils import atomic_save

from edgespec.errors import ResourceError
from edgespec.typed_json import parse_json

logger = logging.getLogger(__name__)

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def read_cached_json(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return parse_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_cached_json(path: Path, value: object) -> None:
    """For what can be computed again: a read-only cache costs time, but stops nothing."""
    with contextlib.suppress(OSError, ResourceError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(path) as file:
            file.write(json.dumps(value).encode())


@contextlib.contextmanager
def replacing_file(target: Path, remedy: str = "choose another --output") -> Iterator[IO[bytes]]:
    """The file takes the place of `target` if the block succeeds."""
    scratch = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        _remove_abandoned_scratch(target)
        # Resolved, since the library would drop a ".." that follows a link.
        resolved = Path(os.path.realpath(target.parent), target.name)
        saving = atomic_save(str(resolved), part_file=scratch.name)
        with contextlib.ExitStack() as lock, saving as file:
            # A second descriptor keeps the lock until the closed file has been renamed.
            lock.callback(os.close, os.dup(file.fileno()))
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
    except OSError as error:
        raise ResourceError(
            f"Cannot write {target} ({error.strerror}); check it, or {remedy}."
        ) from error
    finally:
        # The library leaves it behind if the disk is full.
        with contextlib.suppress(OSError):
            scratch.unlink()


def _remove_abandoned_scratch(target: Path) -> None:
    """A writer that was killed no longer holds the lock on its file."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.*"):
        if path.name.removeprefix(f".{target.name}.").isdecimal():
            with contextlib.suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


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
    renameat2 = ctypes.CDLL(None).renameat2
    return bool(renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
