"""The ROS 2 node under a real rclpy, through tests/support/ros_peer.py."""

import itertools
import json
import subprocess
import threading

import pytest

from tests.support.server import wait_for
from tests.support.targets import REPOSITORY

WITH_ROS = REPOSITORY / "scripts/with-ros.sh"
SUCCEEDED, CANCELED, ABORTED = 4, 5, 6
OK, WARN, ERROR = range(3)


def require_ros():
    if not (REPOSITORY / "build/ros/.built").exists():
        pytest.skip("needs rclpy; scripts/install-ros.sh installs it")
    if subprocess.run([WITH_ROS, "true"]).returncode:
        pytest.skip("needs the package iproute2, and the right to make namespaces")


class Ros:
    """It has no network, so the service must be on a Unix socket."""

    def __init__(self):
        require_ros()
        command = [WITH_ROS, "python", "-m", "tests.support.ros_peer"]
        self._peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.heard, self._names = [], itertools.count()
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._peer.kill()
        self._peer.wait()

    def do(self, method, **keywords):
        self._peer.stdin.write(json.dumps([method, keywords]).encode() + b"\n")
        self._peer.stdin.flush()

    def all(self, kind, **fields):
        wanted = ({"kind": kind} | fields).items()
        return [event for event in self.heard if wanted <= event.items()]

    def next(self, kind, **fields):
        """Waits for such an event, and takes it from those heard."""

        def found():
            events = self.all(kind, **fields)
            assert events or not self.all("exit", name="node"), self.all("exit")
            assert self._peer.poll() is None
            return events

        self.heard.remove(event := wait_for(found, 120)[0])
        return event

    def launch(self, **parameters):
        pairs = [("-p", f"{name}:={json.dumps(value)}") for name, value in parameters.items()]
        self.do("start", flags=[*itertools.chain(*pairs)])

    def start(self, address, **parameters):
        self.launch(address=str(address), diagnostics_period_s=0.3, **parameters)
        self.next("diagnostics")
        wait_for(lambda: self.do("look") or self.next("look")["is_met"])
        return self

    def send(self, prompt="Hello", **fields):
        """Returns the goal's name, once it is accepted."""
        self.do("goal", name=(name := next(self._names)), prompt=prompt, **fields)
        self.next("accepted", name=name)
        return name

    def generate(self, prompt="Hello", **fields):
        return self.next("result", name=self.send(prompt, **fields))

    def set(self, name, value):
        self.do("set", name=name, value=value)
        return self.next("set")

    def _listen(self):
        for line in self._peer.stdout:
            self.heard.append(json.loads(line))
