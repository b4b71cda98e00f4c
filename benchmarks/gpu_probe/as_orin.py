"""Stage 7: stage 5 on 16 SMs, with AGX Orin's launches and no overlap.

Each SM keeps this GPU's bandwidth and clock, so it shows the cost of instructions, and not Orin's
speed.
"""

from dataclasses import replace
from typing import Any

from benchmarks.gpu_probe import speed
from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.stages import Settings
from benchmarks.gpu_probe.steps import without_overlap
from edgespec.backends.cuda.bindings import import_bindings
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.driver import call, primary_context
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.plan import Plan

_MULTIPROCESSORS, _SHARED_BYTES, _L2_BYTES = 16, 164 << 10, 4 << 20


class OrinLab(Lab):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._context, granted = _green_context(min(_MULTIPROCESSORS, self.gpu.multiprocessors))
        self.gpu = replace(
            self.gpu,
            multiprocessors=granted,
            module_multiprocessors=granted,
            shared_bytes=min(_SHARED_BYTES, self.gpu.shared_bytes),
            l2_bytes=_L2_BYTES,
        )

    def tunings_for(self, plan: Plan) -> list[Tuning]:
        return [without_overlap(tuning) for tuning in super().tunings_for(plan)]

    def _device(self) -> Device:
        return Device(self.gpu, self._context)


def _green_context(multiprocessors: int) -> tuple[Any, int]:
    """And its multiprocessors, which the driver may round up."""
    driver, device = import_bindings("driver"), call("cuDeviceGet", 0)
    primary_context()
    whole = call("cuDeviceGetDevResource", device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    (part, *_), _, _ = call("cuDevSmResourceSplitByCount", 1, whole, 0, multiprocessors)
    description = call("cuDevResourceGenerateDesc", [part], 1)
    flags = int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    green = call("cuGreenCtxCreate", description, device, flags)
    return call("cuCtxFromGreenCtx", green), int(part.sm.smCount)


def run(session: Session) -> None:
    lab = OrinLab(session.settings)
    session.figure("multiprocessors", value=lab.gpu.multiprocessors)
    speed.measure(session, lab)
