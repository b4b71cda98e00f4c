"""systemd's notification protocol: lines of text, in datagrams to a socket."""

import asyncio
import contextlib
import os
import socket
import time

from edgespec.server.worker import Worker

_EXTENSION_S, _EXTENSION_INTERVAL_S = 60, 10
# A start that takes longer is taken for hung.
_LONGEST_START_S = 3600
_FEEDS_PER_TIMEOUT = 4


class Notifier:
    """Does nothing outside systemd."""

    def __init__(self) -> None:
        # Taken away, so that no child process speaks for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog_s = int(microseconds) / 1e6 if microseconds.isdecimal() and is_ours else 0.0

    def send(self, *assignments: str) -> None:
        if not self._address:
            return
        text = "\n".join(" ".join(line.split()) for line in assignments)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as to:
            to.settimeout(1)
            to.sendto(text.encode(errors="replace"), self._address)

    def extend_timeout(self, seconds: float) -> None:
        self.send(f"EXTEND_TIMEOUT_USEC={round(seconds * 1e6)}")

    async def extend_start(self, worker: Worker) -> None:
        end = time.monotonic() + _LONGEST_START_S
        while worker.model is None and time.monotonic() < end:
            self.extend_timeout(_EXTENSION_S)
            await asyncio.sleep(_EXTENSION_INTERVAL_S)

    async def feed_watchdog(self, worker: Worker) -> None:
        """Only while the event loop runs, and the worker is idle or has finished a step since."""
        while interval := self.watchdog_s / _FEEDS_PER_TIMEOUT:
            await asyncio.sleep(interval)
            if worker.model is not None and worker.stalled_s < interval:
                self.send("WATCHDOG=1")
