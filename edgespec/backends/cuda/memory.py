"""The device memory of a model. All of it is allocated at the start."""

import ctypes
import os
from dataclasses import dataclass

import numpy as np

from edgespec.backends.base import ATTENTION_SPLIT
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.cuda import arguments, launches
from edgespec.backends.cuda.driver import Device, Gpu
from edgespec.backends.cuda.launches import LOGIT_ROWS, OperatorLaunches
from edgespec.backends.cuda.operands import Operands, StepShape
from edgespec.backends.cuda.packing import Layout
from edgespec.backends.cuda.tuning import STEP_ROWS
from edgespec.backends.plan import PACKED_FILE, Plan
from edgespec.native import binding
from edgespec.native.binding import ABSENT, OperatorRecord
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS

VECTORS = ("norm", "bias", "query_norm", "key_norm", "frequencies")


def output_width(op: OperatorRecord) -> int:
    if op.kind == binding.TREE_ATTENTION:
        return int(op.heads * op.head_dim)
    layout = Layout.of(op.weight, op.swiglu)
    return layout.inputs if op.kind in (binding.EMBED, binding.SPARSE_EXPERTS) else layout.width


def weight_offsets(op: OperatorRecord) -> dict[str, int]:
    """By the name of the operand."""
    offsets = {name: getattr(op, name) for name in VECTORS}
    if op.kind == binding.SPARSE_EXPERTS:
        e = op.experts
        offsets |= {"up": e.up.offset, "down": e.down.offset}
        offsets |= {"gate_scales": e.gate_scales, "activation_norm": e.activation_norm}
    offsets = {name: offset for name, offset in offsets.items() if offset != ABSENT}
    return offsets if op.kind == binding.TREE_ATTENTION else {"weight": op.weight.offset} | offsets


@dataclass(frozen=True)
class Needs:
    """What a plan needs at one context, besides its weights."""

    capacity: int
    kernels: frozenset[str]
    scratch_bytes: int
    cache_bytes: list[int]
    #: Of the values between operators. TensorRT keeps those in memory of its own.
    buffer_bytes: dict[int, int]
    logit_bytes: int
    split_bytes: int

    @staticmethod
    def of(plan: Plan, gpu: Gpu, context: int) -> "Needs":
        slots = context + MAX_TREE_ROWS
        capacity = slots + -slots % ATTENTION_SPLIT
        *body, head = operators = plan.operators
        alike = {_without_places(op): op for op in operators}
        # Computing every expert takes the most.
        shapes = [StepShape(gpu, rows, capacity, plan.cache_bits, True) for rows in STEP_ROWS]
        every = [OperatorLaunches(op, Operands(), s) for op in alike.values() for s in shapes]
        buffers: dict[int, int] = {}
        for op in body:
            size = 4 * MAX_CHUNK_ROWS * output_width(op)
            buffers[op.output] = max(buffers.get(op.output, 0), size)
        vocab_size = output_width(head)
        kernels = {launch.kernel for some in every for launch in some.launches}
        return Needs(
            capacity,
            frozenset(kernels | {"keep_path", "copy_slots", "sample", "read_memory"}),
            max(
                launches.sampler_scratch_bytes(vocab_size), *(some.scratch_bytes for some in every)
            ),
            [launches.kv_cache_bytes(op, capacity, plan.cache_bits) for op in plan.attentions],
            buffers,
            4 * LOGIT_ROWS * vocab_size,
            launches.packed_split_bytes(plan),
        )

    @property
    def total_bytes(self) -> int:
        fixed = self.scratch_bytes + self.logit_bytes + self.split_bytes
        return fixed + sum(self.cache_bytes) + sum(self.buffer_bytes.values())


def _without_places(op: OperatorRecord) -> tuple[object, ...]:
    e = op.experts
    layouts = Layout.of(op.weight, op.swiglu), Layout.of(e.up), Layout.of(e.down)
    return op.kind, op.heads, op.kv_heads, op.head_dim, e.count, e.top_k, *layouts


class ModelMemory:
    """Addresses of what both GPU backends use."""

    def __init__(self, device: Device, plan: Plan, needs: Needs, files: BuildFiles) -> None:
        self.weight_bytes = files.size(PACKED_FILE)
        self.weights = _upload_weights(device, files)
        self.step = device.allocate(ctypes.sizeof(arguments.Step))
        self.scratch = device.allocate(needs.scratch_bytes)
        self.logits = device.allocate(needs.logit_bytes)
        self.packed_split = device.allocate(max(needs.split_bytes, 1))
        self.predictions = device.allocate(MAX_CHUNK_ROWS * ctypes.sizeof(arguments.Prediction))
        self.caches = [device.allocate(size) for size in needs.cache_bytes]
        records = [
            launches.kv_cache(op, address, needs.capacity, plan.cache_bits)
            for op, address in zip(plan.attentions, self.caches, strict=True)
        ]
        table = np.frombuffer(b"".join(map(bytes, records or [arguments.KvCache()])), np.uint8)
        self.cache_table = device.allocate(table.size)
        device.upload(self.cache_table, table)
        device.wait()


def _upload_weights(device: Device, files: BuildFiles) -> int:
    """A piece at a time, because a Jetson's CPU and GPU share their memory."""
    descriptor = os.open(files.folder / PACKED_FILE, os.O_RDONLY)

    def drop_page_cache(length: int) -> None:
        # NvMap fails rather than reclaim it.
        if device.gpu.integrated:
            os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, length, os.POSIX_FADV_DONTNEED)

    try:
        drop_page_cache(files.size(PACKED_FILE))
        address = device.allocate(max(files.size(PACKED_FILE), 1))
        for offset, piece in files.stream(PACKED_FILE):
            device.upload(address + offset, np.frombuffer(piece, np.uint8))
            device.wait()
            drop_page_cache(offset + len(piece))
    finally:
        os.close(descriptor)
    return address
