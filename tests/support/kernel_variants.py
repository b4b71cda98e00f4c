"""Every kernel that a bundle can need. As a program, it compiles the named ones with CUDA 12."""

import contextlib
import ctypes
import functools
import itertools
import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from edgespec.backends.cuda import compiler
from edgespec.backends.cuda.bindings import bindings_major
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.memory import KERNELS_OF_EVERY_MODEL, MemoryPlan
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import OPTIONAL_STEP_ROWS, STAGES, STEP_ROWS, StepTuning, Tuning
from edgespec.backends.encoders.cuda_launches import HEAD_SIZES
from edgespec.bundle.ops import Input
from edgespec.selftest.random_model import ExpertShape
from edgespec.tree import Tree
from tests.support import gpu, hybrids
from tests.support.graphs import FORMATS, RandomModel, all_logits, relative_error

ORIN = Gpu("Orin", 87, 16, 16, 164 << 10, 4 << 20, integrated=True)
RTX = Gpu("RTX 4090", 89, 128, 128, 100 << 10, 72 << 20, integrated=False)
H100 = Gpu("H100", 90, 132, 132, 228 << 10, 50 << 20, integrated=False)
THOR = Gpu("Thor", 110, 20, 20, 228 << 10, 32 << 20, integrated=True)
GPUS = {each.architecture: each for each in (ORIN, RTX, H100, THOR)}
_OF_BITS = ["operands<{}>", "linear<{}>", *(f"attend<{{}}, {size}>" for size in HEAD_SIZES)]
ENCODER_KERNELS = ["encoder_map", "encoder_norm"]
ENCODER_KERNELS += [f"encoder_{name.format(bits)}" for name in _OF_BITS for bits in (16, 32)]


@functools.cache
def _plans():
    plans = []
    for bits, group_size in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            model = RandomModel(Path(folder), bits, group_size).add_shared_direction()
            model.add_attention(2, 2, 256).add_attention(2, 2, 32)
            for head_dim in (512, 32):
                model.add_linear(3 * head_dim, expands=True)
                model.add_tree_attention(1, 1, head_dim, False, window=9)
            model.add_linear(model.hidden, expands=False).add_norm()
            hybrids.per_layer_gate(hybrids.delta_net(model))
            model.operators.append(Input("state", model.hidden, 0, model.newest))
            model.add_experts(ExpertShape(3, 8, top_k=1)).add_experts(ExpertShape(512, 1))
            plans.append(plan_of(model.finish().graph))
    return plans


@functools.cache
def launches(of_gpu, tuned=False):
    """By kernel, its launch with the most shared memory. `tuned` adds the tuner's variants."""
    default = Tuning.default(of_gpu, has_experts=False)
    choices = itertools.product(STAGES, (1, 2)) if tuned else ()
    sizes = (*STEP_ROWS, *OPTIONAL_STEP_ROWS)
    others = [replace(default, steps=dict.fromkeys(sizes, StepTuning(*each))) for each in choices]
    needs = [
        MemoryPlan.of(plan, of_gpu, 200, [default, *others], dense)
        for plan in _plans()
        for dense in (False, True)
    ]
    every = [launch for some in needs for launch in some.launches.values()]
    return {each.kernel: each for each in sorted(every, key=lambda each: each.shared_bytes)}


def variants(architecture, exhaustive, tuned=False):
    """All, or the one of each kernel that needs the most registers."""
    names = [*launches(GPUS[architecture], tuned), *KERNELS_OF_EVERY_MODEL, "try_instructions"]
    names += ENCODER_KERNELS
    if exhaustive:
        return sorted(names)
    wanted = (
        r"\w+$|attend\w*<16, 2|write_kv<16|(embed|head)<8, 32(>|, 64)|linear<4, 64, 64"
        r"|\w+_experts<4, 64, (64|\d>)|encoder_\w+<16(>|, 128)"
    )
    return [*{n.partition("<")[0]: n for n in sorted(names) if re.match(wanted, n)}.values()]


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
