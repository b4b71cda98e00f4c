"""The commands, and the parsing of their arguments."""

import importlib.metadata
from typing import Annotated, Any

import typer

from edgespec.cli.bench import bench
from edgespec.cli.build import build
from edgespec.cli.cache import cache
from edgespec.cli.datastore import datastore
from edgespec.cli.doctor import doctor
from edgespec.cli.export import export
from edgespec.cli.info import info
from edgespec.cli.kit import kit
from edgespec.cli.output import emit
from edgespec.cli.run import run
from edgespec.cli.selftest import selftest
from edgespec.cli.serve import serve
from edgespec.cli.service import service
from edgespec.cli.stats import stats
from edgespec.cli.train import train
from edgespec.cli.tune import tune
from edgespec.cli.warm import warm
from edgespec.errors import OptionError

# typer does not export this, and only some of its versions take it from click.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(info, export, train, build, tune, run, serve, kit),
    *(bench, warm, datastore, doctor, selftest, stats),
):
    app.command()(command)
app.add_typer(cache, name="cache")
app.add_typer(service, name="service")


def _show_version(asked: bool) -> None:
    if asked:
        emit(f"edgespec {importlib.metadata.version('edgespec')}")
        raise typer.Exit


@app.callback()
def _edgespec(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Fast, exact speculative decoding of language models."""


def run_command(arguments: list[str]) -> int:
    """Returns the exit status."""
    try:
        return app(arguments or ["--help"], prog_name="edgespec", standalone_mode=False) or 0
    except _UsageError as error:
        name = error.ctx.command_path if error.ctx else "edgespec"
        raise OptionError(f"{error.format_message().rstrip('.')}; see `{name} --help`.") from error
