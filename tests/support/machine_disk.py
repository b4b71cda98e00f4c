"""The virtual machine's disk: Debian, this edgespec, and a service as the first release left it."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.checkpoints import edit_manifest
from tests.support.machine import AGENT

REPOSITORY = Path(__file__).parents[2]
CACHE = REPOSITORY / "build/machine"
# Made by a Python that is a link in a home folder, which the service's sandbox hides.
ENVIRONMENT = "/home/robot/venv"
PIP = [sys.executable, "-m", "pip", "--quiet"]

UNITS = {
    "commands": "[Service]\nExecStart=/bin/bash /opt/agent\n",
    "asks": "[Unit]\nAfter=edgespec.service\n[Service]\nExecStart=/bin/sleep infinity\n",
    "nv-load-display-modules": (
        "[Service]\nType=oneshot\nRemainAfterExit=yes\n"
        "ExecStart=/bin/sh -c 'while [ -e /opt/no-driver-yet ]; do sleep 1; done'\n"
    ),
}
# Under emulation, Python's imports alone can take longer than the unit allows.
OVERRIDE = "[Service]\nTimeoutStartSec=900\nEnvironment=PYTHONPATH=/opt/steering\n"
QUICK = 'drafter = "none"\ncontext = 132\nprefix_cache_mb = 0\n'


def lack():
    """Why the machine cannot be made here, or None."""
    if platform.machine() != "x86_64" or os.geteuid() != 0:
        return "needs root on x86-64"
    if not all(
        map(shutil.which, ["qemu-system-x86_64", "mmdebstrap", "mke2fs", "ip", "ssh", "curl"])
    ):
        return "needs the packages that `make machine-tools` installs"
    return None


def make_disk(folder, fill=None):
    """Returns the folder of the kernel, and the disk. `fill(root)` installs another service."""
    debian, root, disk = _debian(), folder / "root", folder / "disk"
    _run("cp", "-a", f"{debian}/.", root)
    for add in [fill] if fill else [_add_program, _add_bundles, _add_released_service]:
        add(root)
    _add_instruments(root)
    _run("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "2G")
    shutil.rmtree(root)
    return debian / "boot", disk


def _debian():
    script = REPOSITORY / "scripts/make-debian-root.sh"
    root = CACHE / f"debian-{hashlib.sha256(script.read_bytes()).hexdigest()[:12]}"
    if not root.exists():
        _run(script, root)
    return root


def gather_wheels(wheels):
    """This edgespec's and its dependencies', for the machine's Python."""
    built = f"--config-settings=build-dir={CACHE / 'native'}"
    _run(*PIP, "wheel", "--no-deps", "--no-build-isolation", built, "-w", wheels, REPOSITORY)
    (wheel,) = wheels.iterdir()
    wanted = ["-c", REPOSITORY / "requirements.lock", "pip", f"{wheel}[serve]"]
    _run(*PIP, "download", "--python-version=3.11", "--only-binary=:all:", "-d", wheels, *wanted)


def _add_program(root):
    gather_wheels(root / "wheels")
    inside(
        root,
        f"""useradd --create-home robot
        mkdir -p /home/robot/.local/bin
        ln -s /usr/bin/python3.11 /home/robot/.local/bin/
        /home/robot/.local/bin/python3.11 -m venv --without-pip {ENVIRONMENT}
        PYTHONPATH=$(echo /wheels/pip-*) {ENVIRONMENT}/bin/python -m pip --quiet install \\
            --no-index --no-deps --root-user-action=ignore /wheels/*
        rm -r /wheels""",
    )


def _add_bundles(root):
    for name in ("old", "new"):
        make_bundle(root / "srv" / name)


def make_bundle(folder):
    """Its model has the folder's name."""
    shutil.copytree(REPOSITORY / "tests/data/bundle-v1", folder)
    edit_manifest(folder, source={"model": folder.name, "revision": None, "family": "qwen3"})
    return folder


def _add_released_service(root):
    """Installed into the image from outside, so the first boot must make the user."""
    released, unit = REPOSITORY / "tests/data/service-v1", "etc/systemd/system/edgespec.service"
    (root / "srv/old.toml").write_text(f'{QUICK}api_key = "old-key"\n')
    python = f"{ENVIRONMENT}/bin/python"
    (root / "etc/.updated").touch()  # as after an earlier boot
    install_into(root, root / "srv/old", root / "srv/old.toml", python)
    (bundle,) = (root / "opt/edgespec/bundles").iterdir()
    values = {"MODEL": "old", "BUNDLE": bundle.name, "PREVIOUS": "", "PYTHON": python}
    values["HIDDEN_FOLDERS"] = "/home/robot"
    text = (released / "edgespec.service").read_text()
    (root / unit).write_text(re.sub("@([A-Z_]+)@", lambda name: values[name[1]], text))
    for kind in ("sysusers", "tmpfiles"):
        shutil.copy(released / f"{kind}.conf", root / f"etc/{kind}.d/edgespec.conf")


def install_into(root, bundle, config, python):
    flags = ["--config", config, "--root", root, "--python", python]
    _run(sys.executable, "-m", "edgespec", "service", "install", bundle, *flags)


def _add_instruments(root):
    files = {f"etc/systemd/system/{name}.service": text for name, text in UNITS.items()}
    files["etc/systemd/system/edgespec.service.d/override.conf"] = OVERRIDE
    files["opt/agent"], files["opt/steering/order"] = AGENT, ""
    for name, source in [("sitecustomize", "steering_site"), ("wrapping", "wrapping")]:
        files[f"opt/steering/{name}.py"] = Path(__file__).with_name(f"{source}.py").read_text()
    files["etc/hosts"], files["etc/hostname"] = "127.0.0.1 localhost board\n", "board\n"
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    wants = root / "etc/systemd/system/multi-user.target.wants"
    (wants / "commands.service").symlink_to("../commands.service")


def inside(root, script):
    _run("env", "-i", "PATH=/usr/sbin:/usr/bin", "chroot", root, "/bin/sh", "-ec", script)


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, umask=0o022)
