"""What NVRTC makes of the kernels, for each GPU that we support."""

import ctypes
import inspect
import re

import pytest

from benchmarks.gpu_estimate import FAMILIES, weightless_plan
from edgespec.backends.cuda import arguments, compiler
from edgespec.backends.cuda.memory import MemoryPlan
from edgespec.backends.cuda.tuning import Tuning
from edgespec.errors import BackendError
from edgespec.selftest.shapes import SHAPES
from tests.support import sass, versions
from tests.support.kernel_variants import GPUS, ORIN, launches, variants
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.compilation

ARCHITECTURES = ["sm_87", *map(exhaustive_only, ["sm_89", "sm_90", "sm_110"])]
WITH_PRODUCTS = ("linear", "head", "attend", "multiply_experts", "accumulate_experts")
WITH_PRODUCTS += ("encoder_linear", "encoder_attend")


def assert_no_spills(logs):
    flaws = r".*(?:warning|[1-9]\d* bytes (?:stack frame|spill|smem)).*"
    assert all("0 bytes spill stores" in log for log in logs.values())
    assert {k: found for k, log in logs.items() if (found := re.findall(flaws, log))} == {}


def logs_of(kernels, architecture):
    return {k: cubin.log for k, cubin in compiler.compile_kernels(kernels, architecture).items()}


def resident_blocks(launch, log, gpu):
    """By the rules of CUDA's occupancy calculator."""
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    warps = 4 * (16384 // (32 * (registers + -registers % 8)))
    shared = launch.shared_bytes + -launch.shared_bytes % 128 + 1024
    return min(warps * 32 // launch.threads, 1536 // launch.threads, gpu.shared_bytes // shared)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_spills(architecture, exhaustive):
    assert compiler.nvrtc_version().startswith("13.")
    # The tuner's variants are hundreds, and one that spilled would only lose its contest.
    kernels = variants(architecture, exhaustive, tuned=exhaustive and architecture == "sm_87")
    assert_no_spills(logs_of(kernels, architecture))
    for kernel in variants(architecture, exhaustive=False):
        if kernel.startswith(WITH_PRODUCTS):
            code = sass.disassemble(kernel, architecture)
            assert re.search(r"\bHMMA\.(16816\.F32|1688\.F32\.TF32)", code), kernel
            assert re.search(r"\bLDGSTS\.E[.\w]*\.128", code), kernel


def test_kernels_that_overlap_compile_for_thor():
    kernels = [k for k in variants("sm_110", exhaustive=False) if k.startswith(("linear", "acce"))]
    assert_no_spills(logs_of(kernels, "sm_110"))
    assert all("ACQBULK" in sass.disassemble(kernel, "sm_110") for kernel in kernels)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_every_launch_fits_the_shared_memory_and_small_products_fit_twice(gpu, exhaustive):
    for kernel, launch in launches(gpu, tuned=exhaustive).items():
        is_small = re.match(r"(linear|head)<\d+, \d+, (8|16),", kernel)
        is_small = is_small or (gpu.integrated and kernel.startswith("attend"))
        assert launch.shared_bytes <= gpu.block_shared_bytes(2 if is_small else 1), kernel


@pytest.mark.parametrize("family", FAMILIES)
def test_a_real_shape_needs_only_those_kernels_and_fits_every_gpu(family):
    plan = weightless_plan(SHAPES[family])
    for gpu in GPUS.values():
        needs = MemoryPlan.of(plan, gpu, 32768, [Tuning.default(gpu, has_experts=False)]).launches
        assert needs.keys() <= launches(gpu).keys()
        assert max(each.shared_bytes for each in needs.values()) <= gpu.block_shared_bytes(1)


@pytest.mark.parametrize("architecture", ["sm_87", "sm_89"])
def test_two_blocks_of_linear_fit_a_multiprocessor(architecture, exhaustive):
    gpu, formats = GPUS[architecture], r"\d+, \d+" if exhaustive else "4, 64"
    small = {k: v for k, v in launches(gpu).items() if re.match(f"linear<{formats}, (8|16),", k)}
    logs = logs_of(small, architecture)
    assert len(logs) >= 2
    assert_no_spills(logs)
    for kernel, launch in small.items():
        assert resident_blocks(launch, logs[kernel], gpu) >= 2, kernel


@pytest.mark.parametrize(("rows", "most"), [(8, 134), (16, 164), (64, 486)])
def test_instructions_in_the_int4_loop(rows, most):
    (kernel,) = (name for name in launches(ORIN) if name.startswith(f"linear<4, 64, {rows},"))
    (loop,) = (each for each in sass.loops(kernel) if sass.count(each, "HMMA"))
    # A warp's tiles of 16 outputs, times the rows' tiles, times the 8 steps of 128 inputs.
    assert sass.count(loop, "HMMA") == (1 if rows <= 16 else 2) * rows // 8 * 8
    assert len(loop) <= most


@pytest.mark.parametrize("slices", [2, exhaustive_only(1)])
def test_instructions_per_mma_in_attentions_context_loop(slices):
    # The scores and the weighted values of 16 queries, 128 positions and 64 dimensions a slice.
    needed = 2 * 128 * 64 * slices // (8 * 16)
    loops = sass.loops(f"attend<16, {slices}>")
    loop = next(each for each in loops if sass.count(each, "HMMA") == needed)
    assert sass.count(loop, "MUFU.EX2") >= 64, "the softmax belongs to the loop"
    assert len(loop) <= 8 * needed


def test_jetpack_6s_compiler_and_bindings(exhaustive):
    folder = versions.folder_of("cuda-12.6")
    libraries = [folder / "nvidia" / "cuda_nvrtc" / "lib"]
    kernels = variants("sm_87", exhaustive)
    report = versions.run_module("tests.support.kernel_variants", folder, libraries, *kernels)
    assert (report["nvrtc"], report["bindings"]) == ("12.6", 12)
    assert report["logs"].keys() == set(kernels)
    assert_no_spills(report["logs"])
    assert report["error"] is None or report["error"] < 3e-3


def test_python_lays_out_every_structure_as_the_compiler_does(monkeypatch):
    sources = compiler.kernel_sources()
    lines = [f'#include "{name}"' for name in sources]
    structures = [
        value
        for value in vars(arguments).values()
        if isinstance(value, type) and issubclass(value, ctypes.Structure)
    ]
    for structure in structures:
        name = f"edgespec::{structure.__name__}"
        lines.append(f'static_assert(sizeof({name}) == {ctypes.sizeof(structure)}, "{name}");')
        for field, _ in structure._fields_:
            place, member = getattr(structure, field), f"(({name}*)0)->{field}"
            holds = f"__INTADDR__(&{member}) == {place.offset} && sizeof({member}) == {place.size}"
            lines.append(f'static_assert({holds}, "{name}::{field}");')
    declared = re.findall(r"struct (\w+Arguments) \{", b"".join(sources.values()).decode())
    assert set(declared) <= {structure.__name__ for structure in structures}

    def compile_with(text):
        monkeypatch.setattr(
            compiler, "kernel_sources", lambda: sources | {"all.cuh": text.encode()}
        )
        monkeypatch.setattr(compiler, "_compile", inspect.unwrap(compiler._compile))
        compiler.compile_kernels(["read_memory"], "sm_87")

    monkeypatch.setitem(compiler._HEADERS, "read_memory", "all.cuh")
    compile_with("\n".join(lines))
    with pytest.raises(BackendError, match="static assertion failed"):
        compile_with("\n".join(lines).replace(") == 8 &&", ") == 12 &&"))


def test_an_architecture_that_nvrtc_does_not_know():
    with pytest.raises(BackendError, match=r"cannot compile route for sm_999 .*; install an NVRTC"):
        compiler.compile_kernels(["route"], "sm_999")
