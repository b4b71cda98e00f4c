"""Pauses between steps that hold the temperature down, before the board cuts its own clocks."""

from edgespec.device.monitor import Monitor
from edgespec.errors import OptionError
from edgespec.ranges import check_number

# The share of time that is worked falls from all, so far below the limit, to the least, at it.
_MARGIN_CELSIUS = 5.0
_LEAST_DUTY = 0.1
# Decoding never stops altogether, so that a hot robot still answers and a watchdog sees progress.
_LONGEST_PAUSE_S = 2.0


def check_max_celsius(limit: object) -> float:
    return check_number("max_celsius", limit, 30, 125)


class Pacer:
    def __init__(self, monitor: Monitor, limit: float | None) -> None:
        self._monitor, self._limit = monitor, limit
        if limit is not None and monitor.latest.hottest is None:
            raise OptionError(
                "max_celsius (--max-celsius) needs a temperature sensor, and none can be read; "
                "leave it out, or see `edgespec doctor`."
            )

    @property
    def duty(self) -> float:
        if self._limit is None or (hottest := self._monitor.latest.hottest) is None:
            return 1.0
        return min(1.0, max(_LEAST_DUTY, (self._limit - hottest) / _MARGIN_CELSIUS))

    def pause_after(self, worked_s: float) -> float:
        return min(worked_s * (1 / self.duty - 1), _LONGEST_PAUSE_S)
