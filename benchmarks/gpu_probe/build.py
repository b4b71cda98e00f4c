"""Stage 1: installs edgespec, and lists the versions and the kernels."""

import platform
import time
from pathlib import Path

from benchmarks.gpu_probe import wheels
from benchmarks.gpu_probe.session import Session


def run(session: Session) -> None:
    settings, start = session.settings, time.monotonic()
    if settings.wheels:
        session.figure("wheels", value=wheels.install(Path(settings.wheels), settings.site))
        session.figure("install_seconds", value=time.monotonic() - start)
    versions = {name: wheels.version_of(name) for name in ("edgespec", "torch", *wheels.LIBRARIES)}
    session.figure("versions", value={"python": platform.python_version(), **versions})

    # It could not be imported until now.
    from benchmarks.gpu_probe.inventory import take_inventory

    take_inventory(session)
