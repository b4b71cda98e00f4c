"""Building a bundle for the CPU, and opening the build."""

import contextlib
import functools
import os
import zlib
from pathlib import Path
from typing import Any

from edgespec.backends.base import ATTENTION_SPLIT
from edgespec.backends.cache import BuildSlot, DamagedBuildError
from edgespec.backends.check import CHECK_CONTEXT, check_build
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.backends.cpu.packing import LANES, CpuPacker
from edgespec.backends.cpu.weights import load_weights
from edgespec.backends.plan import make_plan
from edgespec.bundle.manifest import WEIGHTS_FILE, Manifest
from edgespec.bundle.operators import Graph, TreeAttention
from edgespec.bundle.reader import Bundle
from edgespec.device.host import device_name, require_memory
from edgespec.errors import BackendError
from edgespec.files import sha256_of
from edgespec.native import binding
from edgespec.tree import MAX_TREE_ROWS

ISA_VARIABLE = "EDGESPEC_CPU_ISA"

# Raise this when the packed layout or the files of a build change.
_LAYOUT_VERSION = "1"
_PLAN_FILE = "plan.bin"
_PACKED_FILE = "packed.bin"
_WORKING_BYTES = 64 << 20
_NEVER_TOLERATED = 0.7


def choose_isa() -> str:
    supported = binding.supported_isas()
    asked = os.environ.get(ISA_VARIABLE, "").strip()
    if asked in ("", "auto"):
        return supported[0]
    # `avx512`, `avx512_vnni` and `AVX512-VNNI` all mean the same.
    spelled = asked.lower().replace("_", "-")
    for isa in supported:
        if spelled in (isa, isa.partition("-")[0], isa.replace("-", "")):
            return isa
    raise BackendError(
        f"{ISA_VARIABLE} asks for {asked!r}, which this CPU cannot run; "
        f"unset it or choose from {', '.join(supported)}."
    )


def open_cpu_backend(bundle: Bundle, *, context: int, threads: int, rebuild: bool) -> CpuBackend:
    isa = choose_isa()
    key = {
        "layout": _LAYOUT_VERSION,
        "native library": sha256_of(binding.library_path()),
        "device": device_name(),
    }
    slot = BuildSlot(bundle.id, f"cpu-{isa}", key)
    open_build = functools.partial(_open, isa=isa, threads=threads, context=context)
    backend = None if rebuild else slot.open_if_sound(open_build)
    if backend is None:
        backend = _build(bundle, slot, isa=isa, threads=threads, context=context)
    backend.measurements_path = slot.folder / f"measured-{threads}-threads.json"
    return backend


def _build(bundle: Bundle, slot: BuildSlot, *, isa: str, threads: int, context: int) -> CpuBackend:
    manifest, graph = bundle.manifest, bundle.read_graph()
    weight_bytes, token_bytes = manifest.files[WEIGHTS_FILE].bytes, cache_bytes_per_token(graph)
    _require_memory(weight_bytes, token_bytes, context)
    with slot.writing(weight_bytes) as folder:
        with (folder / _PACKED_FILE).open("wb") as file:
            plan = make_plan(graph, CpuPacker(bundle.weights, file))
        (folder / _PLAN_FILE).write_bytes(plan)
        weights, checksum = load_weights(folder / _PACKED_FILE, threads)
        start = functools.partial(
            CpuBackend, plan, weights, cache_bits=graph.cache_bits, isa=isa, threads=threads
        )
        with contextlib.closing(start(context=CHECK_CONTEXT)) as trial:
            check_build(trial, manifest.known_answer, _tolerance(manifest))
        details = {"cache_bits": graph.cache_bits, "cache_bytes_per_token": token_bytes}
        slot.describe(folder, details | {"checksum": _checksum(checksum, plan, details)})
    return start(context=context)


def _open(folder: Path, details: Any, *, isa: str, threads: int, context: int) -> CpuBackend:
    expected = details.pop("checksum")
    packed = folder / _PACKED_FILE
    _require_memory(packed.stat().st_size, details["cache_bytes_per_token"], context)
    plan = (folder / _PLAN_FILE).read_bytes()
    weights, checksum = load_weights(packed, threads)
    if _checksum(checksum, plan, details) != expected:
        raise DamagedBuildError
    return CpuBackend(
        plan, weights, cache_bits=details["cache_bits"], isa=isa, threads=threads, context=context
    )


def _tolerance(manifest: Manifest) -> float:
    """The limit of known_answer_error(). Only integer weights meet int8 activations here."""
    floor, share = {"fp32": (0.001, 0.0), "fp16": (0.002, 0.1)}.get(manifest.weights, (0.02, 4.0))
    return min(floor + share * manifest.known_answer.rounding_error, _NEVER_TOLERATED)


def _checksum(of_weights: int, plan: bytes, details: dict[str, int]) -> int:
    return zlib.crc32(plan + repr(details).encode(), of_weights)


def cache_bytes_per_token(graph: Graph) -> int:
    """A key, a value padded to whole slices, and a float scale for each."""
    return sum(
        op.kv_heads * ((2 * op.head_dim + -op.head_dim % LANES) * graph.cache_bits // 8 + 8)
        for op in graph.operators
        if isinstance(op, TreeAttention)
    )


def _require_memory(weight_bytes: int, token_bytes: int, context: int) -> None:
    slots = context + MAX_TREE_ROWS + ATTENTION_SPLIT
    require_memory(
        weight_bytes + slots * token_bytes + _WORKING_BYTES,
        f"The weights and a context of {context} tokens",
        "lower --context, or export with --weights int4",
    )
