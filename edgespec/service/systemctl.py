"""The running systemd."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from edgespec.errors import SetupError, first_line
from edgespec.service.layout import UNIT_NAME, Layout


def is_booted() -> bool:
    return Path("/run/systemd/system").is_dir()


class Systemd:
    def require_control(self) -> None:
        if not is_booted():
            raise SetupError(
                "systemd does not run this machine; use `edgespec serve`, or --root for an image."
            )
        if os.geteuid() != 0:
            raise SetupError("Changing the service needs root; run the same command with sudo.")

    def create_user(self, layout: Layout) -> None:
        self._run("systemd-sysusers", str(layout.sysusers))
        self._run("systemd-tmpfiles", "--create", str(layout.tmpfiles))

    def restart(self) -> None:
        """Returns once the service has reported ready."""
        self.reload()
        self._run("systemctl", "restart", UNIT_NAME)

    def stop(self) -> None:
        """Also forgets a failure, which would leave the whole system `degraded`."""
        self._run("systemctl", "stop", UNIT_NAME)
        with contextlib.suppress(SetupError):  # systemd unloads a unit that stopped cleanly
            self._run("systemctl", "reset-failed", UNIT_NAME)

    def reload(self) -> None:
        self._run("systemctl", "daemon-reload")

    def properties(self) -> dict[str, str]:
        names = "--property=ActiveState,StatusText,NRestarts"
        lines = self._run("systemctl", "show", names, UNIT_NAME).splitlines()
        return {name: value for name, _, value in (line.partition("=") for line in lines)}

    def backend(self) -> str | None:
        """That of the running service."""
        found = re.match(r"Serving .*\) on (\w+) \(", self.properties().get("StatusText", ""))
        return found[1] if found else None

    def is_active(self) -> bool:
        return self.properties().get("ActiveState") in ("active", "activating")

    def _run(self, *command: str) -> str:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SetupError(
                f"`{' '.join(command)}` failed ({first_line(done.stderr)}); "
                "see `journalctl -u edgespec`."
            )
        return done.stdout
