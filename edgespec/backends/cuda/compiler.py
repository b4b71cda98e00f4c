"""Compiles kernels to cubins with NVRTC, from our own headers alone."""

import base64
import functools
import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from edgespec.backends.cuda.bindings import bindings_major, import_bindings
from edgespec.errors import BackendError, first_line
from edgespec.native.binding import library_path

_HEADERS = {
    "accept": "sampler.cuh",
    "accumulate_experts": "narrow_experts.cuh",
    "activate_experts": "activate_experts.cuh",
    "attend": "attention.cuh",
    "attend_with_options": "attention.cuh",
    "combine_experts": "combine_experts.cuh",
    "convolve": "convolution.cuh",
    "copy_slots": "move_slots.cuh",
    "delta_net": "delta_net.cuh",
    "embed": "embed.cuh",
    "encoder_attend": "encoder_attention.cuh",
    "encoder_linear": "encoder_linear.cuh",
    "encoder_map": "encoder_values.cuh",
    "encoder_norm": "encoder_values.cuh",
    "encoder_operands": "encoder_values.cuh",
    "finish_attention": "finish_attention.cuh",
    "finish_attention_with_options": "finish_attention.cuh",
    "gate": "gate.cuh",
    "head": "head.cuh",
    "input": "states.cuh",
    "keep_path": "move_slots.cuh",
    "linear": "linear.cuh",
    "multiply_experts": "experts.cuh",
    "norm_rows": "norm.cuh",
    "predict": "predict.cuh",
    "prepare_rows": "prepare.cuh",
    "read_memory": "bandwidth.cuh",
    "replay_convolution": "convolution.cuh",
    "replay_delta_net": "delta_net.cuh",
    "route": "routing.cuh",
    "survey": "survey.cuh",
    "tap": "states.cuh",
    "try_instructions": "instructions.cuh",
    "write_kv": "write_kv.cuh",
}
# Each compilation takes about 200 MB.
_MOST_THREADS = 6


@dataclass(frozen=True)
class Cubin:
    symbol: str
    image: bytes
    #: The assembler's report of registers and spills.
    log: str = ""


@functools.cache
def kernel_sources() -> dict[str, bytes]:
    folder = library_path().parent / "cuda"
    sources = {path.name: path.read_bytes() for path in sorted(folder.glob("*.cuh"))}
    if not sources:
        raise BackendError("The CUDA sources are missing; install edgespec again.")
    return sources


def source_digest() -> str:
    return hashlib.sha256(b"\0".join(kernel_sources().values())).hexdigest()


def nvrtc_version() -> str:
    try:
        _, major, minor = import_bindings("nvrtc").nvrtcVersion()
    except BackendError:
        raise
    except Exception as error:  # each version of the bindings has its own type for this
        package = "nvidia-cuda-nvrtc" + ("-cu12" if bindings_major() == 12 else "")
        raise BackendError(
            f"NVRTC {bindings_major()}, which compiles the kernels, does not load "
            f"({first_line(error)}); run `pip install {package}`, or on a Jetson "
            "`sudo apt install nvidia-cuda`."
        ) from error
    return f"{major}.{minor}"


def compile_kernels(kernels: Iterable[str], architecture: str) -> dict[str, Cubin]:
    """A kernel's name is as in C++, such as `embed<8, 32>`."""
    nvrtc_version()
    names = sorted(set(kernels))
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        cubins = pool.map(lambda name: _compile(name, architecture), names)
        return dict(zip(names, cubins, strict=True))


def cubins_to_json(cubins: dict[str, Cubin]) -> str:
    return json.dumps(
        {k: [c.symbol, base64.b64encode(c.image).decode()] for k, c in cubins.items()}
    )


def cubins_from_json(text: bytes) -> dict[str, Cubin]:
    return {k: Cubin(symbol, base64.b64decode(b)) for k, (symbol, b) in json.loads(text).items()}


@functools.cache
def _compile(kernel: str, architecture: str) -> Cubin:
    nvrtc, sources = import_bindings("nvrtc"), kernel_sources()

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(nvrtc, name)(*arguments)
        if int(status):
            raise _failure(kernel, architecture, status.name)
        return next(iter(results), None)

    def fetch(what: str) -> bytearray:
        content = bytearray(call(f"nvrtcGet{what}Size", program))
        call(f"nvrtcGet{what}", program, content)
        return content

    source = f'#include "{_HEADERS[kernel.partition("<")[0]]}"\n'.encode()
    names, expression = [name.encode() for name in sources], f"edgespec::{kernel}".encode()
    # Contraction could fuse a multiply and an add in one variant of a kernel and not in another.
    flags = [f"--gpu-architecture={architecture}", "--std=c++17", "--fmad=false"]
    # NVRTC 12.6 would take a generic lambda for host code.
    flags += ["--device-as-default-execution-space", "--ptxas-options=-v"]
    options = [flag.encode() for flag in flags]
    program = call(
        "nvrtcCreateProgram", source, b"kernel.cu", len(names), [*sources.values()], names
    )
    try:
        call("nvrtcAddNameExpression", program, expression)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if int(status):
            errors = (line for line in log.splitlines() if "error" in line)
            raise _failure(kernel, architecture, next(errors, status.name))
        symbol = call("nvrtcGetLoweredName", program, expression).decode()
        return Cubin(symbol, bytes(fetch("CUBIN")), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _failure(kernel: str, architecture: str, reason: str) -> BackendError:
    return BackendError(
        f"NVRTC {nvrtc_version()} cannot compile {kernel} for {architecture} ({reason.strip()}); "
        "install an NVRTC that knows this GPU, and report a bug if that does not help."
    )
