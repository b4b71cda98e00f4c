"""A bridge for virtual machines, in a network namespace that has no way out."""

import os
import subprocess


class Network:
    """Its machines count from 1."""

    def __init__(self, machines):
        self._name, self._machines = f"edgespec-test-{os.getpid()}", machines

    def __enter__(self):
        subprocess.run(["ip", "netns", "add", self._name], check=True)
        lines = ["link set lo up", "link add hub up type bridge"]
        lines += [f"address add {self.address(100)}/24 dev hub"]
        for number in range(1, self._machines + 1):
            lines += [f"tuntap add tap{number} mode tap", f"link set tap{number} master hub up"]
        try:
            command = [*self.inside(), "ip", "-batch", "-"]
            subprocess.run(command, input="\n".join(lines), text=True, check=True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        subprocess.run(["ip", "netns", "delete", self._name], check=True)

    def inside(self):
        """The start of a command."""
        return ["ip", "netns", "exec", self._name]

    def card(self, number):
        """qemu's -nic."""
        own = f"ifname=tap{number},mac=52:54:00:00:00:{number:02x}"
        return f"tap,{own},script=no,downscript=no,model=virtio-net-pci"

    @staticmethod
    def address(number):
        """From the range for documentation."""
        return f"192.0.2.{number}"
