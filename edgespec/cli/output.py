"""Writing to the terminal, or to a pipe that may close."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator


def emit(text: str, end: str = "\n") -> None:
    """Writes to standard output at once. If its reader has left, ends as quietly as `cat` does."""
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        # Or Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise OSError(error.errno, error.strerror, "Standard output") from error


def note(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of (stage, done, total): bars on a terminal, a line per stage in a log."""
    if not sys.stderr.isatty():
        yield lambda stage, done, _: note(f"{stage} ...") if done == 0 else None
        return

    from rich.console import Console
    from rich.progress import Progress, TaskID, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    bars = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    tasks: dict[str, TaskID] = {}

    def show(stage: str, done: int, total: int) -> None:
        if total == 0:  # the stage has bars of its own, or none
            note(f"{stage} ...")
            return
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield show
    finally:
        if tasks:
            bars.stop()
