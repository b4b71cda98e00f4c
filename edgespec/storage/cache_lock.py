"""Keeps `edgespec cache clean` from deleting what another process is writing or opening."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def using_cache(cache: Path) -> Iterator[None]:
    """Any number may, and it nests. A model that has loaded needs no file, and so no lock."""
    with contextlib.ExitStack() as stack:
        # Whatever needs to write there reports the fault, with its own remedy.
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(_opened(cache)), fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def alone_in_cache(cache: Path) -> Iterator[None]:
    with _opened(cache) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("Waiting for another process that is exporting, building or loading.")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def is_locked(folder: Path) -> bool:
    """Whether a writer is filling this staging folder now."""
    try:
        with _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
