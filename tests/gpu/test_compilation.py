"""What NVRTC makes of the kernels, for each GPU that we support."""

import ctypes
import importlib.metadata
import inspect
import os
import re
import subprocess

import pytest

from edgespec.backends.cuda import arguments, compiler
from edgespec.errors import BackendError
from tests.support import versions
from tests.support.kernel_variants import shared_bytes_by_kernel, variants
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.compilation

ARCHITECTURES = ["sm_87", exhaustive_only("sm_89"), exhaustive_only("sm_90"), "sm_110"]
WITH_PRODUCTS = ("linear", "attend", "project_experts", "contract_experts")


def assert_fits(logs):
    launched_with = shared_bytes_by_kernel()
    for kernel, log in logs.items():
        assert "warning" not in log, f"{kernel}: {log}"
        spills = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
        assert set(spills) == {"0"}, f"{kernel}: {log}"
        static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        assert static_bytes + launched_with[kernel] <= 99 << 10, kernel


def disassemble(kernel, architecture, folder):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    program = next(file for file in files if file.name == "nvdisasm").locate()
    (folder / "k.cubin").write_bytes(compiler.compile_kernels([kernel], architecture)[kernel].image)
    return subprocess.check_output([os.fspath(program), "-c", folder / "k.cubin"], text=True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_spills(architecture, exhaustive, tmp_path):
    assert compiler.nvrtc_version().startswith("13.")
    cubins = compiler.compile_kernels(variants(exhaustive), architecture)
    assert_fits({kernel: cubin.log for kernel, cubin in cubins.items()})

    for kernel in (name for name in variants(exhaustive=False) if name.startswith(WITH_PRODUCTS)):
        code = disassemble(kernel, architecture, tmp_path)
        assert re.search(r"\bHMMA\.(16816\.F32|1688\.F32\.TF32)", code), kernel
        assert re.search(r"\bLDG(STS)?\.E[.\w]*\.128", code), kernel


def test_jetpack_6s_compiler_and_bindings(exhaustive):
    folder = versions.folder_of("cuda-12.6")
    libraries = [folder / "nvidia" / "cuda_nvrtc" / "lib"]
    kernels = variants(exhaustive)
    report = versions.run_module("tests.support.kernel_variants", folder, libraries, *kernels)
    assert (report["nvrtc"], report["bindings"]) == ("12.6", 12)
    assert report["logs"].keys() == set(kernels)
    assert_fits(report["logs"])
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
    with pytest.raises(BackendError, match=r"cannot compile top_k for sm_999 .*; install an NVRTC"):
        compiler.compile_kernels(["top_k"], "sm_999")
