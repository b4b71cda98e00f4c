import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgespec.cli.flags import (
    BundleArgument,
    DraftHeadFlag,
    ServiceConfigFlag,
    ServiceEmbeddingsFlag,
    WarmPromptsFlag,
)
from edgespec.cli.output import emit, progress_display

if TYPE_CHECKING:
    from edgespec.service.installer import Installer

service = typer.Typer(help="Run the server under systemd, from every boot.", rich_markup_mode=None)

RootFlag = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Work on a system image, and start nothing.")
]
PythonFlag = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The Python that has edgespec there. Default: this one."),
]
CheckCommandFlag = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="A shell command that must succeed too.")
]
AllowDegradedFlag = Annotated[
    bool, typer.Option("--allow-degraded", help="Pass the check although /health names problems.")
]


@service.command()
def install(
    bundle: BundleArgument,
    config: ServiceConfigFlag = None,
    draft_head: DraftHeadFlag = None,
    embedding_bundle: ServiceEmbeddingsFlag = None,
    warm_prompts: WarmPromptsFlag = None,
    root: RootFlag = None,
    python: PythonFlag = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="First tune it for this GPU, in about two minutes.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Keep it only if it passes `service check`.")
    ] = False,
    check_command: CheckCommandFlag = None,
    allow_degraded: AllowDegradedFlag = False,
) -> None:
    """Check a bundle, and serve it from now on. If that fails, the earlier one goes on."""
    from edgespec.service.health_check import HealthCheck

    is_checked = check or check_command or allow_degraded
    health = HealthCheck(check_command, allow_degraded) if is_checked else None
    with progress_display() as show:
        progress = functools.partial(show, "Tuning") if tune else None
        model = _installer(root).install(
            bundle, config, python, progress, draft_head, embedding_bundle, health, warm_prompts
        )
    _report(model, root)


@service.command(name="check")
def check_health(
    check_command: CheckCommandFlag = None, allow_degraded: AllowDegradedFlag = False
) -> None:
    """Ask the running service for a few tokens, and require /health to say `ready`."""
    from edgespec.service.health_check import HealthCheck
    from edgespec.service.layout import Layout

    HealthCheck(check_command, allow_degraded).run(Layout(Path("/")).config)
    emit("The service is healthy.")


@service.command()
def rollback(root: RootFlag = None, python: PythonFlag = None) -> None:
    """Go back to the bundle that was served before."""
    _report(_installer(root).roll_back(python), root)


@service.command()
def uninstall(
    root: RootFlag = None,
    purge: Annotated[
        bool, typer.Option("--purge", help="Also delete the configuration and the run records.")
    ] = False,
) -> None:
    """Stop the service, and remove its unit, bundles and builds."""
    _installer(root).uninstall(purge=purge)
    emit("The service is removed." + " Its configuration and records are kept." * (not purge))


@service.command()
def status(
    root: RootFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Say what is installed, and whether it runs. If not, the exit status is 3."""
    from edgespec.service.status import service_status

    facts = service_status(root)
    lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]
    emit(json.dumps(facts) if as_json else "\n".join(lines))
    if not facts["installed"] or facts["state"] not in (None, "active"):
        raise typer.Exit(3)


def _installer(root: Path | None) -> "Installer":
    from edgespec.service.installer import Installer
    from edgespec.service.layout import Layout
    from edgespec.service.systemctl import Systemd

    if root:
        return Installer(Layout(root), None)
    systemd = Systemd()
    systemd.require_control()
    return Installer(Layout(Path("/")), systemd)


def _report(model: str, root: Path | None) -> None:
    emit(
        f"{root} will serve {model} from boot." if root else f"{model} is served, from every boot."
    )
