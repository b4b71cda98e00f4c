import json
from pathlib import Path
from typing import Annotated

import typer

from edgespec.cli.output import emit
from edgespec.errors import OptionError


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    sysroot: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Examine a captured tree of another machine.")
    ] = None,
) -> None:
    """Say what this machine is, which backends work, and how to mend the others."""
    from edgespec.doctor.report import as_text, examine

    if sysroot and not sysroot.is_dir():
        raise OptionError(f"--sysroot {sysroot} is not a folder; give one with etc, proc and sys.")
    report = examine(sysroot)
    emit(json.dumps(report) if as_json else as_text(report))
