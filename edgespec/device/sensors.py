"""Power, temperatures and clocks from sysfs. What cannot be read is missing, never zero."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from edgespec.device.system_files import find, read_number, read_value

# The first whose rails all exist gives the total. Other rails lie inside these.
_TOTALS = (
    ("board", ("VIN",)),
    ("module", ("VDD_IN",)),
    ("module", ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")),
    ("module", ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0")),
)
# A zone that is asleep reads -256 degrees.
_COLDEST_MILLIDEGREES = -100_000


@dataclass(frozen=True)
class Reading:
    watts: float | None = None
    #: What `watts` covers: `board`, `module` or `gpu`.
    power_scope: str | None = None
    rail_watts: dict[str, float] = field(default_factory=dict)
    celsius: dict[str, float] = field(default_factory=dict)
    gpu_hz: int | None = None
    cpu_hz: int | None = None
    gpu_load: float | None = None
    #: Whether heat or power is holding the clocks down now.
    throttled: bool | None = None
    #: Since boot. Each cuts the clocks for a moment.
    overcurrent_events: int | None = None

    @property
    def hottest(self) -> float | None:
        return max(self.celsius.values(), default=None)


class Sensors(Protocol):
    def read(self) -> Reading: ...


class SysfsSensors:
    """Finds its files once, by name, since their numbers change from boot to boot."""

    def __init__(self, root: Path) -> None:
        #: The files whose product is a rail's microwatts.
        self._rails: dict[str, tuple[Path, ...]] = {}
        for chip in _chips(root, "ina3221"):
            for channel in (1, 2, 3):
                if (label := read_value(chip / f"in{channel}_label")) not in ("", "NC"):
                    self._rails[label] = chip / f"in{channel}_input", chip / f"curr{channel}_input"
        for chip in _chips(root, "ina238"):
            if read_value(chip / "label") in ("", "VIN"):
                self._rails["VIN"] = (chip / "power1_input",)
        self._total = next((t for t in _TOTALS if self._rails.keys() >= set(t[1])), None)

        self._zones = {
            read_value(zone / "type") or zone.name: zone / "temp"
            for zone in find(root, "sys/class/thermal/thermal_zone*")
        }
        self._brakes = [
            device / "cur_state"
            for device in find(root, "sys/class/thermal/cooling_device*")
            if read_value(device / "type").startswith(("cpufreq", "devfreq"))
        ]
        self._overcurrents = [
            counter
            for chip in _chips(root, "soctherm_oc")
            for counter in chip.glob("oc?_event_cnt")
        ]
        self._gpus = find(root, "sys/class/devfreq/*.gpu", "sys/class/devfreq/gpu-gpc-*")[:1]
        self._cpus = find(root, "sys/devices/system/cpu/cpu0/cpufreq/scaling_cur_freq")

    def read(self) -> Reading:
        rails = {name: w for name, files in self._rails.items() if (w := _watts(files)) is not None}
        scope, names = self._total or (None, ())
        has_total = bool(names) and rails.keys() >= set(names)
        zones = {name: read_number(path) for name, path in self._zones.items()}
        brakes, events = _numbers(self._brakes), _numbers(self._overcurrents)
        loads = _numbers([gpu / "device/load" for gpu in self._gpus])
        return Reading(
            watts=sum(rails[name] for name in names) if has_total else None,
            power_scope=scope if has_total else None,
            rail_watts=rails,
            celsius={
                name: value / 1000
                for name, value in zones.items()
                if value is not None and value > _COLDEST_MILLIDEGREES
            },
            gpu_hz=max(_numbers([gpu / "cur_freq" for gpu in self._gpus]), default=None),
            cpu_hz=max((1000 * khz for khz in _numbers(self._cpus)), default=None),
            gpu_load=loads[0] / 1000 if loads else None,
            throttled=any(brakes) if brakes else None,
            overcurrent_events=sum(events) if events else None,
        )


def _chips(root: Path, name: str) -> list[Path]:
    named = [c for c in find(root, "sys/class/hwmon/hwmon*") if read_value(c / "name") == name]
    return named or find(root, f"sys/bus/*/drivers/{name}/*/hwmon/hwmon*")


def _numbers(paths: list[Path]) -> list[int]:
    return [number for number in map(read_number, paths) if number is not None]


def _watts(files: tuple[Path, ...]) -> float | None:
    """No rail gives power back, so a negative reading is a bad one."""
    microwatts = 1
    for factor in map(read_number, files):
        if factor is None or factor < 0:
            return None
        microwatts *= factor
    return microwatts / 1e6
