"""A desktop GPU's sensors, and Thor's load. On Orin, NVML knows almost nothing."""

import importlib
import os
from collections.abc import Callable
from typing import Any

from edgespec.device.sensors import Reading

# The software's power cap and thermal slowdown, and the hardware's three slowdowns.
_THROTTLING = 0x04 | 0x20 | 0x08 | 0x40 | 0x80


class NvmlSensors:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle

    def read(self) -> Reading:
        nvml = self._nvml
        milliwatts = self._ask(nvml.nvmlDeviceGetPowerUsage)
        celsius = self._ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
        megahertz = self._ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)
        use = self._ask(nvml.nvmlDeviceGetUtilizationRates)
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return Reading(
            watts=None if milliwatts is None else milliwatts / 1000,
            power_scope=None if milliwatts is None else "gpu",
            celsius={} if celsius is None else {"gpu": float(celsius)},
            gpu_hz=None if megahertz is None else megahertz * 10**6,
            gpu_load=None if use is None else use.gpu / 100,
            throttled=None if reasons is None else bool(reasons & _THROTTLING),
        )

    def joules(self) -> float | None:
        """Since the driver was loaded. The power is a mean over a second, so it lags an answer."""
        millijoules = self._ask(self._nvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if millijoules is None else float(millijoules) / 1000

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            return query(self._handle, *arguments)
        except self._nvml.NVMLError:
            return None


def open_nvml(gpu_name: str | None) -> NvmlSensors | None:
    """NVML numbers GPUs otherwise than CUDA, so ours is found by its name and by our process."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
        every = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        handles = [h for h in every if gpu_name in (None, nvml.nvmlDeviceGetName(h))]
        if gpu_name and len(handles) > 1:
            running = nvml.nvmlDeviceGetComputeRunningProcesses
            handles = [h for h in handles if any(p.pid == os.getpid() for p in running(h))]
    except nvml.NVMLError:
        return None
    return NvmlSensors(nvml, handles[0]) if handles else None
