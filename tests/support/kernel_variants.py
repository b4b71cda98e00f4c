"""Every kernel that a bundle can need. As a program, it compiles the named ones with CUDA 12."""

import contextlib
import ctypes
import functools
import json
import re
import sys
import tempfile
from pathlib import Path

from edgespec.backends.cuda import compiler
from edgespec.backends.cuda.bindings import bindings_major
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.launches import OperatorLaunches
from edgespec.backends.cuda.operands import Operands, StepShape
from edgespec.backends.cuda.packing import plan_without_weights
from edgespec.backends.cuda.tuning import STEP_ROWS
from edgespec.bundle.operators import EXPERT_GROUP_SIZES
from edgespec.selftest.random_model import ExpertShape
from edgespec.tree import Tree
from tests.support import gpu
from tests.support.graphs import FORMATS, RandomModel, all_logits, relative_error

GPUS = [Gpu("Orin", 87, 16, 4 << 20, True), Gpu("RTX 4090", 89, 128, 72 << 20, False)]


@functools.cache
def shared_bytes_by_kernel():
    """The most that each is launched with."""
    most = dict.fromkeys(["keep_path", "copy_slots", "sample", "read_memory"], 0)
    for bits, group_size in {*FORMATS, *EXPERT_GROUP_SIZES.items()}:
        with tempfile.TemporaryDirectory() as folder:
            model = RandomModel(Path(folder), bits, group_size).add_attention(8, 2, 256)
            if group_size == EXPERT_GROUP_SIZES[bits]:
                model.add_experts(ExpertShape(3, 8, top_k=1))
            plan = plan_without_weights(model.finish().graph)
        shapes = [StepShape(g, rows, 256, plan.cache_bits) for g in GPUS for rows in STEP_ROWS]
        every = [OperatorLaunches(op, Operands(), s) for op in plan.operators for s in shapes]
        for launch in (launch for some in every for launch in some.launches):
            most[launch.kernel] = max(most.get(launch.kernel, 0), launch.shared_bytes)
    return most


def variants(exhaustive):
    """All, or one of each kernel for each width of number."""
    every = sorted(shared_bytes_by_kernel())
    return every if exhaustive else [*{re.sub(r"(<\d+),.*", r"\1", k): k for k in every}.values()]


def _error_on_an_emulated_orin():
    emulator = gpu.emulator()
    emulator["capability"], emulator["driver_version"], emulator["integrated"] = 87, 12060, 1
    with tempfile.TemporaryDirectory() as folder:
        model, tree = RandomModel(Path(folder), 4).add_attention().finish(), Tree.chain([1, 2, 3])
        with contextlib.closing(model.open(CudaBuilder(1), 16)) as backend:
            return relative_error(all_logits(backend, tree), model.reference([], tree))


if __name__ == "__main__":
    # The bindings would prefer the NVRTC of this environment to one that is not yet loaded.
    ctypes.CDLL("libnvrtc.so.12")
    cubins = compiler.compile_kernels(sys.argv[1:], "sm_87")
    report = {
        "nvrtc": compiler.nvrtc_version(),
        "bindings": bindings_major(),
        "logs": {kernel: cubin.log for kernel, cubin in cubins.items()},
        "error": _error_on_an_emulated_orin() if gpu.IS_EMULATED else None,
    }
    json.dump(report, sys.stdout)
