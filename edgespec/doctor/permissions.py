"""Who can open the GPU's devices."""

import os
from collections.abc import Iterator
from pathlib import Path

from edgespec.device.system_files import read_value
from edgespec.doctor.findings import Problem

SERVICE_USER = "edgespec"
# A captured tree keeps no owners, so the groups are known by name.
_GROUPS = {"dev/nvmap": "video", "dev/dri/renderD*": "render"}


def permission_problems(root: Path, *, is_live: bool) -> Iterator[Problem]:
    users = [line.split(":") for line in read_value(root / "etc/passwd").splitlines()]
    groups = [line.split(":") for line in read_value(root / "etc/group").splitlines()]
    main_group = next((u[3] for u in users if u[0] == SERVICE_USER and len(u) > 3), None)
    joined = {
        g[0]
        for g in groups
        if len(g) > 3 and (g[2] == main_group or SERVICE_USER in g[3].split(","))
    }
    for pattern, group in _GROUPS.items():
        for device in sorted(root.glob(pattern))[:1]:
            name = f"/{device.relative_to(root)}"
            if main_group is not None and group not in joined:
                yield Problem(
                    f"The user {SERVICE_USER} cannot open {name}, for lack of the group {group}.",
                    f"sudo usermod -aG {group} {SERVICE_USER}",
                )
            if is_live and not os.access(device, os.R_OK | os.W_OK):
                yield Problem(
                    f"You cannot open {name}, for lack of the group {group}.",
                    f'sudo usermod -aG {group} "$USER", and log in again',
                )
