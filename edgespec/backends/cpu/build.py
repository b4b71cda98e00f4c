"""Building a bundle for the CPU, and opening the build."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, cast

from edgespec.backends.base import cache_slots
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import MEMORY_REMEDY, Builder, Footprint, Tolerance, code_digest
from edgespec.backends.cpu.backend import CpuBackend, as_cpu
from edgespec.backends.cpu.packing import LANES, CpuPacker
from edgespec.backends.cpu.weights import load_weights
from edgespec.backends.plan import PACKED_FILE, Plan, make_plan
from edgespec.backends.record import Record
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import (
    Embed,
    Gate,
    Head,
    Input,
    Linear,
    Norm,
    Operator,
    SharedAttention,
    SparseExperts,
    Tap,
    TreeAttention,
    TreeConvolution,
    TreeDeltaNet,
)
from edgespec.bundle.tensors import WeightFile
from edgespec.device.host import device_name, require_memory
from edgespec.errors import BackendError
from edgespec.native import binding
from edgespec.storage.disk import sha256_of
from edgespec.tree import MAX_TREE_ROWS, STATE_ROWS

ISA_VARIABLE = "EDGESPEC_CPU_ISA"

_WORKING_BYTES = 64 << 20
# The residual stream, an operator's input and output, and the queries.
_ROW_BUFFERS = 4
# Larger trees seldom pay on a CPU.
_USUAL_TREE_ROWS = 32
# As in kernels/cpu/model.cpp.
_HELD_LOGITS = 1 << 22
_DELTA_RECORD_BYTES = 1088


def choose_isa() -> str:
    supported = binding.supported_isas()
    asked = os.environ.get(ISA_VARIABLE, "").strip()
    if asked in ("", "auto"):
        return supported[0]
    # `avx512vnni`, `avx512_vnni` and `AVX512-VNNI` all mean the same.
    spelled = asked.lower().replace("_", "-")
    for isa in supported:
        if spelled in (isa, isa.removesuffix("-dot"), isa.replace("-", "")):
            return isa
    raise BackendError(
        f"{ISA_VARIABLE} asks for {asked!r}, which this CPU cannot run; "
        f"unset it or choose from {', '.join(supported)}."
    )


class CpuBuilder(Builder):
    name = "cpu"
    options = (
        *("Linear.gelu", "SparseExperts.gelu", "Head.soft_cap"),
        *("Norm.groups", "Norm.residual_scale"),
        *("TreeAttention.mutual_images", "TreeAttention.shifts"),
        *("TreeAttention.window", "TreeAttention.bidirectional"),
        *("TreeAttention.value_norm", "TreeAttention.output_gate"),
    )

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._isa = choose_isa()
        self.target = f"cpu-{self._isa}"
        self.weights_target = f"weights-{self.target}"
        self.key = {
            "code": code_digest(),
            "native library": sha256_of(binding.library_path()),
            "device": device_name(),
        }

    def operators(self) -> Collection[type[Operator]]:
        # As in kernels/cpu/plan.cpp.
        return (
            *(Embed, Input, Linear, Norm, Gate, SparseExperts, Tap, Head),
            *(TreeAttention, SharedAttention, TreeConvolution, TreeDeltaNet),
        )

    def tolerance(self, weights: str) -> Tolerance:
        # Only integer weights meet int8 activations here.
        floats = {"fp32": Tolerance(0.001), "fp16": Tolerance(0.002, 0.1)}
        return floats.get(weights, Tolerance(0.02, 4.0))

    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        fixed = weight_bytes + _recurrent_bytes(graph.recurrent, MAX_TREE_ROWS)
        self._require_memory(fixed, cache_bytes_per_token(graph), self.taps.width, context)

    def pack(self, graph: Graph, weights: WeightFile, folder: Path) -> None:
        target = as_cpu(self.sharing.target).plan if self.sharing else None
        with (folder / PACKED_FILE).open("wb") as file:
            make_plan(graph, CpuPacker(weights, file, self._isa), target).write(folder)

    def open(self, files: BuildFiles, context: int) -> CpuBackend:
        plan = Plan.read(files)
        plan = plan if self.sharing else plan.with_taps(self.taps)
        token_bytes = _cache_bytes(plan.attentions, plan.cache_bits)
        fixed = files.size(PACKED_FILE) + _recurrent_bytes(plan.recurrent, MAX_TREE_ROWS)
        state_width = max(self.taps.width, plan.state_width)
        self._require_memory(fixed, token_bytes, state_width, context)
        return CpuBackend(
            plan.records,
            load_weights(files, PACKED_FILE),
            cache_bits=plan.cache_bits,
            isa=self._isa,
            threads=self.threads,
            context=context,
            dense_experts=self.dense_experts,
            state_width=state_width,
            sharing=self.sharing,
        )

    def _require_memory(self, fixed: int, token_bytes: int, state_width: int, context: int) -> None:
        states = 0 if self.sharing else 4 * STATE_ROWS * state_width
        cache = 0 if self.sharing and self.sharing.caches else cache_slots(context) * token_bytes
        require_memory(
            fixed + states + cache + _WORKING_BYTES,
            f"The weights and a context of {context} tokens",
            MEMORY_REMEDY,
        )


def cpu_footprint(graph: Graph, context: int) -> Footprint:
    """Working memory counts only as far as a chunk and a tree touch it."""
    widest = max(op.output_width for op in graph.operators[:-1])
    logits = min(_USUAL_TREE_ROWS * graph.vocab_size, _HELD_LOGITS)
    floats = _ROW_BUFFERS * CpuBackend.prefill_rows * widest + logits
    return Footprint(
        graph.weight_bytes,
        cache_slots(context) * cache_bytes_per_token(graph),
        4 * floats + _recurrent_bytes(graph.recurrent, _USUAL_TREE_ROWS),
    )


def _recurrent_bytes(operators: Sequence[Operator | Record], rows: int) -> int:
    """The state, and a tree's records or a chain's last state. See kernels/cpu/recurrence.h."""
    state = record = 0
    for op in cast(Sequence[Any], operators):
        if hasattr(op, "taps"):
            state += 4 * op.width * (op.taps - 1)
            record += 4 * op.width
        else:
            state += 4 * op.value_heads * op.key_dim * op.value_dim
            record += op.value_heads * _DELTA_RECORD_BYTES
    return state + max(state, rows * record)


def cache_bytes_per_token(graph: Graph) -> int:
    attentions = [op for op in graph.operators if isinstance(op, TreeAttention)]
    return _cache_bytes(attentions, graph.cache_bits)


def _cache_bytes(attentions: Sequence[TreeAttention | Record], bits: int) -> int:
    """A key, a value padded to whole slices, and a float scale for each."""
    return sum(
        op.kv_heads * ((2 * op.head_dim + -op.head_dim % LANES) * bits // 8 + 8)
        for op in attentions
    )
