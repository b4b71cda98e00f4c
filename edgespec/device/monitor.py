"""Watching the sensors while answers are computed, from a thread that otherwise does not exist."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from edgespec.device.board import power_mode, read_board
from edgespec.device.nvml import open_nvml
from edgespec.device.sensors import Reading, Sensors, SysfsSensors
from edgespec.device.system_files import system_root

_INTERVAL_S = 0.1
# The power sensors take about 0.6 s to settle.
SHORTEST_RELIABLE_S = 1.0


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Of the machine during one answer. None where there is no sensor."""

    watts: float | None = None
    power_scope: str | None = None
    joules_per_token: float | None = None
    energy_reliable: bool | None = None
    peak_celsius: float | None = None
    throttled: bool | None = None
    power_mode: str | None = None


class Watch:
    """The sums of one answer's readings."""

    def __init__(self, mode: str | None, joules: Callable[[], float | None] = lambda: None) -> None:
        self._mode, self._joules = mode, joules
        self._start = time.monotonic(), joules()
        self._watt_sum, self._watt_count = 0.0, 0
        self._scope: str | None = None
        self._peak: float | None = None
        self._throttled: bool | None = None
        self._events: int | None = None

    def add(self, reading: Reading) -> None:
        if reading.watts is not None:
            self._watt_sum += reading.watts
            self._watt_count += 1
            self._scope = reading.power_scope
        if reading.hottest is not None:
            self._peak = reading.hottest if self._peak is None else max(self._peak, reading.hottest)
        signs = [self._throttled, reading.throttled]
        if (events := reading.overcurrent_events) is not None:
            signs.append(self._events is not None and events > self._events)
            self._events = events
        self._throttled = None if signs.count(None) == len(signs) else any(signs)

    def conditions(self, seconds: float, tokens: int) -> Conditions:
        watts = self._watt_sum / self._watt_count if self._watt_count else None
        (start, before), after = self._start, self._joules()
        # The counter may not have moved during a very short answer.
        if before is not None and after is not None and after > before:
            watts = (after - before) / (time.monotonic() - start)
        return Conditions(
            watts=watts,
            power_scope=self._scope,
            joules_per_token=watts * seconds / tokens if watts is not None and tokens else None,
            energy_reliable=None if watts is None else seconds >= SHORTEST_RELIABLE_S,
            peak_celsius=self._peak,
            throttled=self._throttled,
            power_mode=self._mode,
        )


class Monitor:
    def __init__(self, gpu_name: str | None = None) -> None:
        """A desktop GPU's power counts only if the model runs on it."""
        self._root = system_root()
        self.board = read_board(self._root)
        desktop_gpu = open_nvml(gpu_name) if gpu_name and not self.board else None
        self._sensors: Sensors = desktop_gpu or SysfsSensors(self._root)
        self._joules = desktop_gpu.joules if desktop_gpu else lambda: None
        # Thor has no load in sysfs.
        self._thor = open_nvml(None) if self.board and self.board.module == "AGX Thor" else None
        self._lock = threading.RLock()
        self._watches: list[Watch] = []
        self._is_sampling = False
        self.latest = self.read()
        self._has_sensors = self.board is not None or self.latest != Reading()

    def read(self) -> Reading:
        reading = self._sensors.read()
        if self._thor:
            reading = replace(reading, gpu_load=self._thor.read().gpu_load)
        self.latest = reading
        return self.latest

    def power_mode(self) -> str | None:
        return power_mode(self._root) if self.board else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[Watch]:
        watch = Watch(self.power_mode(), self._joules)
        with self._lock:
            self._watches.append(watch)
            if self._is_sampling:
                watch.add(self.latest)
            elif self._has_sensors:
                self._is_sampling = True
                threading.Thread(target=self._sample, name="sensors", daemon=True).start()
        try:
            yield watch
        finally:
            with self._lock:
                self._watches.remove(watch)

    def _sample(self) -> None:
        while True:
            reading = self.read()
            with self._lock:
                if not self._watches:
                    self._is_sampling = False
                    return
                for watch in self._watches:
                    watch.add(reading)
            time.sleep(_INTERVAL_S)
