"""Keeps two trainings from writing the same files."""

import contextlib
import fcntl
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def holding(path: Path, if_taken: Callable[[], None]) -> Iterator[None]:
    """Waits for the lock, unless `if_taken` raises."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if_taken()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
