"""Where the service's files lie, on this machine or in an image."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from edgespec.device.system_files import read_value
from edgespec.errors import SetupError
from edgespec.native.binding import library_path

UNIT_NAME = "edgespec.service"
BUNDLES = "opt/edgespec/bundles"
CONFIG, NEXT_CONFIG = "etc/edgespec/edgespec.toml", "etc/edgespec/.next.toml"


def template(name: str) -> Path:
    """One of the files in jetson/."""
    return library_path().parents[1] / "service" / "templates" / name


@dataclass(frozen=True)
class Installed:
    """The ids of releases. The unit names them, so replacing it switches in one step."""

    bundle: str | None
    previous: str | None


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.unit = self._inside(f"etc/systemd/system/{UNIT_NAME}")
        self.enabled = self._inside(f"etc/systemd/system/multi-user.target.wants/{UNIT_NAME}")
        self.config = self._inside(CONFIG)
        self.next_config = self._inside(NEXT_CONFIG)
        # First by name, so that the operator's own drop-ins still override it.
        self.trial = self._inside(f"run/systemd/system/{UNIT_NAME}.d/00-trial.conf")
        # Where `systemctl edit` and `systemctl set-property` write.
        self.drop_ins = [
            self._inside(f"{top}/systemd/{name}/{UNIT_NAME}.d")
            for top in ("etc", "run")
            for name in ("system", "system.control")
        ]
        self.updated_stamp = self._inside("etc/.updated")
        self.sysusers = self._inside("etc/sysusers.d/edgespec.conf")
        self.tmpfiles = self._inside("etc/tmpfiles.d/edgespec.conf")
        self.bundles = self._inside(f"{BUNDLES}/any").parent
        self.tunings = self._inside("opt/edgespec/tunings/any").parent
        self.caches = self._inside("var/cache/edgespec/any").parent
        self.records = self._inside("var/lib/edgespec")

    def installed(self) -> Installed:
        text = read_value(self.unit)
        found = (
            re.search(rf"^X-{key}=([0-9a-f]+)$", text, re.MULTILINE)
            for key in ("Bundle", "PreviousBundle")
        )
        return Installed(*(match and match[1] for match in found))

    def installed_python(self) -> str | None:
        found = re.search(r'^ExecStart="(.+?)" ', read_value(self.unit), re.MULTILINE)
        return found[1].replace("%%", "%") if found else None

    def named(self, path: str) -> Path:
        """Where a file lies that the configuration names by its absolute path."""
        return self._inside(path.lstrip("/"))

    def _inside(self, name: str) -> Path:
        """An image's absolute links would lead into the machine that builds it."""
        path = self.root / name
        if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(self.root)):
            raise SetupError(f"{path.parent} is a link that leaves {self.root}; make it relative.")
        return path
