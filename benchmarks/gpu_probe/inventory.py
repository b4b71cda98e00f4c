"""The GPU, and each kernel's registers and resident blocks."""

import contextlib
import dataclasses
import re

from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from edgespec.backends.cuda import compiler, driver
from edgespec.backends.cuda.device import Device, Launch
from edgespec.backends.cuda.memory import KERNELS_OF_EVERY_MODEL, MemoryPlan
from edgespec.backends.cuda.packing import plan_of

_IN_LOG = {"registers": r"Used (\d+) registers", "spilled_bytes": r"(\d+) bytes spill stores"}


def take_inventory(session: Session) -> None:
    lab = Lab(session.settings)
    gpu, sizes = lab.gpu, lab.sizes
    session.figure("gpu", value=dataclasses.asdict(gpu))
    session.figure("versions", "driver", value=driver.driver_version())
    session.figure("versions", "nvrtc", value=compiler.nvrtc_version())
    session.figure("versions", "kernel_source", value=compiler.source_digest())

    launches: dict[str, Launch] = {}
    for name in sizes.shapes:
        plan = plan_of(lab.model(name).graph)
        launches |= MemoryPlan.of(plan, gpu, sizes.capacity, lab.tunings_for(plan)).launches
    cubins = lab.cubins({*launches, *KERNELS_OF_EVERY_MODEL})
    kernels: dict[str, dict[str, int]] = {kernel: {} for kernel in cubins}
    with contextlib.closing(Device(gpu)) as device, device.current():
        for kernel, cubin in cubins.items():
            device.load_kernel(kernel, cubin.symbol, cubin.image)
            for fact, pattern in _IN_LOG.items():
                if found := re.findall(pattern, cubin.log):
                    kernels[kernel][fact] = max(map(int, found))
        for kernel, launch in launches.items():
            kernels[kernel] |= {
                "threads": launch.threads,
                "shared_bytes": launch.shared_bytes,
                "resident_blocks": device.resident_blocks(launch),
            }
    session.figure("kernels", value=kernels)
    unfit = [kernel for kernel in launches if not kernels[kernel]["resident_blocks"]]
    session.check("Every block fits an SM", f"not those of {unfit[0]}" if unfit else None)
