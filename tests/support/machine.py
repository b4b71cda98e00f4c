"""A Debian machine under qemu's software emulation, which runs shell commands."""

import base64
import select
import subprocess
import time

# Only to end a test that hangs. Emulation on a busy host is a hundred times slower than a board.
PATIENCE_S = 900

# With fixed addresses, qemu translates a program once, and not at each of its starts.
KERNEL_FLAGS = "root=/dev/vda rw console=ttyS0 quiet mitigations=off cryptomgr.notests norandmaps"
KERNEL_FLAGS += " net.ifnames=0"
# They would take most of a boot's time.
UNUSED = ["getty.target", "ldconfig.service", "timers.target", "systemd-logind.service"]
UNUSED += ["systemd-udev-trigger.service", "systemd-journal-catalog-update.service", "ssh.service"]

# A line in is a command, and a line out is its status and output, both in base64.
AGENT = """#!/bin/bash
modprobe virtio_console
until [ -e /dev/vport*p1 ]; do sleep 1; done
until exec 3<>"$(echo /dev/vport*p1)"; do sleep 1; done
echo 0 >&3
while read -r line <&3; do
    bash -ec "$(base64 -d <<<"$line")" >/run/output 2>&1 </dev/null 3>&-
    echo "$? $(base64 -w0 /run/output)" >&3
    rm /run/output
done
"""


class Machine:
    """It has no network, unless it gets a `Network` and a number there."""

    def __init__(self, boot_folder, disk, network=None, number=0):
        self._boot_folder, self._disk, self._qemu = boot_folder, disk, None
        self._network, self._number = network, number

    def boot(self):
        """Returns once commands are taken, which is before the boot is complete."""
        options = {
            "-accel": "tcg",
            "-cpu": "Nehalem",  # AVX2 is slower to emulate than to do without
            "-smp": 1,
            "-m": 1536,
            "-nic": self._network.card(self._number) if self._network else "none",
            "-display": "none",
            "-kernel": self._boot_folder / "vmlinuz",
            "-initrd": self._boot_folder / "initrd",
            "-append": " ".join([KERNEL_FLAGS, *(f"systemd.mask={unit}" for unit in UNUSED)]),
            "-drive": f"file={self._disk},format=raw,if=virtio,cache=unsafe",
            "-serial": f"file:{self._disk.with_suffix('.log')}",
            "-chardev": "stdio,id=commands",
        }
        command = self._network.inside() if self._network else []
        command += ["qemu-system-x86_64", "-nodefaults", "-no-reboot"]
        command += [str(word) for option in options.items() for word in option]
        command += ["-device", "virtio-serial"]
        command += ["-device", "virtserialport,chardev=commands,name=commands"]
        self._qemu = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._reply()

    def cut_power(self):
        """What the guest has not written to its disk is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.communicate()
            self._qemu = None

    def attempt(self, script):
        """Returns the exit status, and both outputs as one text."""
        self._qemu.stdin.write(base64.b64encode(script.encode()) + b"\n")
        self._qemu.stdin.flush()
        return self._reply()

    def run(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"{script}\n{output}"
        return output

    def wait_until(self, script):
        end = time.monotonic() + PATIENCE_S
        while self.attempt(script)[0]:
            assert time.monotonic() < end, script
            time.sleep(8)  # each look takes the guest a second

    def _reply(self):
        assert select.select([self._qemu.stdout], [], [], PATIENCE_S)[0], "The machine is silent."
        line = self._qemu.stdout.readline()
        assert line, "The machine has stopped; see the console's log beside its disk."
        status, _, output = line.partition(b" ")
        return int(status), base64.b64decode(output).decode(errors="replace").strip()
