"""jetson/ansible/rollout.yml under a real ansible-core."""

import json
import os
import re
import subprocess
from dataclasses import dataclass

import pytest

from tests.support.targets import REPOSITORY


def fleet_tool(name):
    if not (path := REPOSITORY / "build/fleet/bin" / name).exists():
        pytest.skip(f"needs {name}; scripts/install-fleet-tools.sh installs it")
    return path


def write_sums(kit):
    script = "find * -type f ! -name SHA256SUMS | LC_ALL=C sort | xargs sha256sum >SHA256SUMS"
    subprocess.run(script, shell=True, cwd=kit, check=True)


@dataclass
class Rollout:
    status: int
    output: str

    def having(self, outcome):
        """The boards for which Ansible's recap counts one, such as `changed` or `failed`."""
        return re.findall(rf"(?m)^(\S+) +: ok=.*\b{outcome}=[1-9]", self.output)

    def sent_to(self, board):
        return re.findall(rf"(?m)^changed: \[{board}\] => \(item=(.*)\)$", self.output)


def roll_out(folder, boards, kit, *flags, prefix=(), **variables):
    """In `folder`. `boards` has each one's variables."""
    (folder / "inventory.json").write_text(json.dumps({"edgespec": {"hosts": boards}}))
    command = [*prefix, fleet_tool("ansible-playbook"), "-i", "inventory.json"]
    command += [REPOSITORY / "jetson/ansible/rollout.yml", *flags]
    command += ["-e", json.dumps({"edgespec_kit": os.path.relpath(kit, folder)} | variables)]
    return run_playbook(folder, command)


def run_playbook(folder, command):
    (folder / "ansible.cfg").write_text("[connection]\npipelining = true\n")
    own = {"PWD": str(folder), "ANSIBLE_HOME": str(folder / "ansible"), "LC_ALL": "C.UTF-8"}
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | own,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout, flush=True)
    return Rollout(done.returncode, done.stdout)
