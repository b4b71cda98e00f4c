"""Three virtual machines that an earlier kit has provisioned, and a workstation's view of them."""

import contextlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgespec.service import kit
from tests.support import machine_disk
from tests.support.machine import PATIENCE_S, Machine
from tests.support.network import Network
from tests.support.playbook import roll_out
from tests.support.targets import REPOSITORY

NAMES = ["robot-1", "robot-2", "robot-3"]


def key_of(model):
    return f"{model}-key"


class Fleet(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self.machines = folder, {}

    def start(self):
        self._network = self.enter_context(Network(len(NAMES)))
        machine_disk.gather_wheels(self._folder / "wheels")
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._folder / "id")
        boot, disk = machine_disk.make_disk(self._folder, self._provision)
        for number, name in enumerate(NAMES, 1):
            _run("cp", disk, self._folder / name)
            self.callback((self._folder / name).unlink)
            self.machines[name] = Machine(boot, self._folder / name, self._network, number)
            self.callback(self.machines[name].cut_power)
        disk.unlink()
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._boot, NAMES))

    def make_kit(self, model):
        """As `edgespec kit` makes it, but for the machines' processor and Python."""
        folder = self._folder / model
        bundle, config = machine_disk.make_bundle(folder / model), folder / "edgespec.toml"
        config.write_text(f'{machine_disk.QUICK}host = "0.0.0.0"\napi_key = "{key_of(model)}"\n')
        script = (REPOSITORY / "jetson/install.sh").read_text()
        (folder / "install.sh").write_text(script.replace("aarch64", "x86_64"))
        with pytest.MonkeyPatch.context() as patch:
            wheels = self._folder / "wheels"
            patch.setattr(kit, "JETPACKS", {"7": ("3.11", [])})
            patch.setattr(kit, "template", lambda name: folder / name)
            patch.setattr(kit, "_cross_compile", lambda _, to: shutil.copytree(wheels, to))
            patch.setattr(kit, "_download", lambda *_: None)
            kit.make_kit(bundle, folder / "kit", "7", None, config)
        return folder / "kit"

    def roll_out(self, source, **variables):
        options = f"-F /dev/null -o UserKnownHostsFile={self._folder / 'known_hosts'}"
        common = {
            "ansible_user": "robot",
            "ansible_ssh_private_key_file": str(self._folder / "id"),
            "ansible_ssh_common_args": options,
            "ansible_python_interpreter": "/usr/bin/python3",
            "ansible_ssh_timeout": PATIENCE_S,
        }
        boards = {name: common | {"ansible_host": _address(name)} for name in NAMES}
        # Each look takes an emulated machine seconds.
        variables["edgespec_poll_s"] = 60
        return roll_out(self._folder, boards, source, prefix=self._network.inside(), **variables)

    def answers(self, name, model):
        """Over the network, with that model's key."""
        question = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3})
        command = ["curl", "-sS", "--noproxy", "*", "--max-time", PATIENCE_S, "--json", question]
        command += ["--oauth2-bearer", key_of(model), f"{_address(name)}:8000/v1/chat/completions"]
        return json.loads(_run(*self._network.inside(), *command)).get("model") == model

    def _provision(self, root):
        """Outside the emulator, where installing the wheels takes a twentieth of the time."""
        shutil.copytree(self.make_kit("old"), root / "opt/edgespec/kit")
        shutil.copy(self._folder / "id.pub", root / "srv/authorized_keys")
        machine_disk.inside(
            root,
            """/opt/edgespec/kit/install.sh --prefix /opt/edgespec
            mv /opt/edgespec/bin/edgespec /usr/local/bin/
            useradd --create-home --password '*' robot
            install -D -o robot /srv/authorized_keys /home/robot/.ssh/authorized_keys
            echo 'robot ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/robot""",
        )
        (environment,) = (root / "opt/edgespec/environments").iterdir()
        python = f"/{environment.relative_to(root)}/bin/python"
        bundle, config = root / "opt/edgespec/kit/bundle", root / "opt/edgespec/kit/edgespec.toml"
        machine_disk.install_into(root, bundle, config, python)
        shutil.rmtree(bundle)
        host_key = (root / "etc/ssh/ssh_host_ed25519_key.pub").read_text()
        (self._folder / "known_hosts").write_text(f"{','.join(map(_address, NAMES))} {host_key}")

    def _boot(self, name):
        machine = self.machines[name]
        machine.boot()
        machine.run(f"""modprobe virtio_net
            until ip address add {_address(name)}/24 dev eth0; do sleep 1; done
            ip link set eth0 up
            mkdir -p /run/sshd
            /usr/sbin/sshd -o UsePAM=no""")
        machine.wait_until("[[ $(systemctl is-active edgespec) =~ ^(active|failed) ]]")


def _address(name):
    return Network.address(NAMES.index(name) + 1)


def _run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
