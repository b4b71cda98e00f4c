"""The entry point: every way a command can end becomes a status and at most one sentence."""

import importlib.metadata
import io
import logging
import signal
import sys
from typing import Annotated, NoReturn

import typer

from edgespec.cli.build import build
from edgespec.cli.export import export
from edgespec.cli.output import note
from edgespec.cli.run import run
from edgespec.cli.stats import stats
from edgespec.errors import EdgespecError, OptionError

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (export, build, run, stats):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"edgespec {importlib.metadata.version('edgespec')}")
        raise typer.Exit


@app.callback()
def _edgespec(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Fast, exact speculative decoding of language models."""


def main() -> None:
    logger = logging.getLogger("edgespec")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Leaves through the clean-up code, so that a stopped export removes its partial files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="edgespec")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except EdgespecError as error:
        _fail(str(error), 2 if isinstance(error, OptionError) else 1)
    except MemoryError:
        _fail("Memory ran out; close other programs, lower --context, or use a smaller model.", 1)
    except OSError as error:
        subject = error.filename or "A file"
        _fail(f"{subject} cannot be used ({error.strerror}); check the disk and permissions.", 1)


def _fail(message: str, status: int) -> NoReturn:
    note(f"edgespec: {message}")
    sys.exit(status)
