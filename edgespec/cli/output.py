"""Writing to the terminal, or to a pipe that may close."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence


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


def table(rows: Sequence[Sequence[str]], aligns: str) -> str:
    """Plain text, never wrapped. The first row is the header; `aligns` has < or > per column."""
    from rich.console import Console
    from rich.table import Table

    header, *body = rows
    grid = Table(box=None, pad_edge=False)
    for title, align in zip(header, aligns, strict=True):
        grid.add_column(title, justify="left" if align == "<" else "right")
    for row in body:
        grid.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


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
