"""The device memory of a model. All of it is allocated at the start."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edgespec.backends.base import cache_slots
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.cuda import arguments, handover, kv_cache
from edgespec.backends.cuda.chooser import chooser_scratch_bytes
from edgespec.backends.cuda.device import Device, Launch
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.layout import FLOAT_BYTES
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.cuda.operators import GPU_OPERATORS, OperatorLaunches, links_of
from edgespec.backends.cuda.recurrent_launches import Side, replay_launch
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.plan import PACKED_FILE, Plan
from edgespec.bundle.ops import SharedAttention, TreeAttention
from edgespec.bundle.ops.fields import has_output
from edgespec.bundle.tensors import BORROWED
from edgespec.device.host import drop_page_cache
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, STATE_ROWS

#: The path comes first, so that one copy takes it and the predictions. TensorRT aligns to 256.
PREDICTIONS_AT = ctypes.sizeof(arguments.Path) + -ctypes.sizeof(arguments.Path) % 256
RESULT_BYTES = PREDICTIONS_AT + MAX_CHUNK_ROWS * ctypes.sizeof(arguments.Prediction)

#: With `tap`, one build serves any taps.
KERNELS_OF_EVERY_MODEL = {"keep_path", "copy_slots", "survey", "accept", "read_memory", "tap"}


@dataclass(frozen=True)
class Duties:
    """What a plan holds for itself or for others. A draft head's program has few."""

    #: Of the buffer of hidden states that it owns.
    state_width: int = 0
    has_caches: bool = True
    chooses_tokens: bool = True


OF_A_MODEL = Duties()


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes that a plan needs at one context, besides its weights."""

    duties: Duties
    capacity: int
    #: For each kernel of the operators, its launch with the most shared memory.
    launches: dict[str, Launch]
    scratch_bytes: int
    cache_bytes: list[int]
    #: Of the values between operators. TensorRT keeps those in memory of its own.
    buffer_bytes: dict[int, int]
    record_bytes: list[int]
    logit_bytes: int
    kv_block_bytes: int

    @staticmethod
    def of(
        plan: Plan,
        gpu: Gpu,
        context: int,
        tunings: Iterable[Tuning],
        dense_experts: bool = False,
        duties: Duties = OF_A_MODEL,
    ) -> "MemoryPlan":
        """Enough for any of the `tunings`."""
        capacity = cache_slots(context)
        operators = plan.operators
        links = links_of(plan)
        pairs = zip(operators, links, strict=True)
        alike = {
            (bytes(op.without_places()), link.follows, link.is_read): (op, link)
            for op, link in pairs
        }
        shape = StepShape.of(gpu, capacity, plan.cache_bits, dense_experts)
        shapes = {shape(tuning, rows) for tuning in tunings for rows in tuning.steps}
        every = [OperatorLaunches(op, {}, link, s) for op, link in alike.values() for s in shapes]
        launches = [launch for some in every for launch in some.launches]
        launches += [replay_launch(op, 0, 0) for op, _ in alike.values() if op.kind.is_recurrent]
        buffers: dict[int, int] = {}
        most_rows = max(each.rows for each in shapes)
        for value in (op.output for op in operators if has_output(op.kind)):
            size = FLOAT_BYTES * most_rows * value.width
            buffers[value.buffer] = max(buffers.get(value.buffer, 0), size)
        vocab_size, bits = plan.vocab_size, plan.cache_bits
        with_caches = plan.with_caches if duties.has_caches else []
        for_choosing = chooser_scratch_bytes(vocab_size) if duties.chooses_tokens else 0
        return MemoryPlan(
            duties,
            capacity,
            {each.kernel: each for each in sorted(launches, key=lambda each: each.shared_bytes)},
            max(for_choosing, *(some.scratch_bytes for some in every)),
            [GPU_OPERATORS[op.kind].cache_bytes(op, capacity, bits) for op in with_caches],
            buffers,
            [handover.buffer_bytes(links, turn) for turn in (0, 1)],
            FLOAT_BYTES * MAX_TREE_ROWS * vocab_size,
            kv_cache.packed_kv_block_bytes(plan) if duties.has_caches else 0,
        )

    @property
    def state_bytes(self) -> int:
        return FLOAT_BYTES * STATE_ROWS * self.duties.state_width

    @property
    def total_bytes(self) -> int:
        fixed = self.scratch_bytes + self.logit_bytes + self.kv_block_bytes + sum(self.record_bytes)
        return fixed + self.state_bytes + sum(self.cache_bytes) + sum(self.buffer_bytes.values())


def kernels_of(plan: Plan, gpu: Gpu, tunings: list[Tuning]) -> set[str]:
    """For any context, with or without `--dense-experts`."""
    modes = (False, True) if plan.experts else (False,)
    every = (MemoryPlan.of(plan, gpu, 1, tunings, dense).launches for dense in modes)
    return KERNELS_OF_EVERY_MODEL.union(*every)


def cache_bytes_per_step(plan: Plan, context: int) -> int:
    """The keys and values that a row sees; and each recurrent state, read and written."""
    attentions = (op for op in plan.operators if op.kind in (TreeAttention, SharedAttention))
    return sum(
        kv_cache.kv_cache_bytes(op, min(op.window or context, context), plan.cache_bits)
        for op in attentions
    ) + sum(2 * Side.of(op).state_bytes for op in plan.recurrent)


class ModelMemory:
    """Addresses of what both GPU backends use."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        sizes: MemoryPlan,
        files: BuildFiles,
        target: "ModelMemory | None" = None,
        lent_caches: Sequence[int] = (),
    ) -> None:
        """A `target` lends its weights and its hidden states."""

        def allocate(size: int) -> int:
            return device.allocate(size) if size else 0

        self.weight_bytes, self.capacity = files.size(PACKED_FILE), sizes.capacity
        self.weights: int = _upload_weights(device, files)
        self._borrowed_weights = target.weights if target else 0
        self.owns_states = target is None
        self.states: int = target.states if target else allocate(sizes.state_bytes)
        self.state_width: int = target.state_width if target else sizes.duties.state_width
        self.step = device.allocate(ctypes.sizeof(arguments.Step))
        self.scratch = device.allocate(sizes.scratch_bytes)
        self.logits = allocate(sizes.logit_bytes)
        self.packed_kv_block = allocate(sizes.kv_block_bytes)
        self.path = device.allocate(RESULT_BYTES)
        self.predictions = self.path + PREDICTIONS_AT
        even, odd = map(device.allocate, sizes.record_bytes)
        self.links = links_of(plan, self.address_of, (even, odd))
        self.caches = [*lent_caches, *map(device.allocate, sizes.cache_bytes)]
        #: By operator. 0 for one that uses none.
        self.cache_addresses = [
            0 if n is None else self.caches[n] for n in kv_cache.cache_numbers(plan)
        ]
        table = np.frombuffer(
            kv_cache.cache_table(plan, self.cache_addresses, sizes.capacity), np.uint8
        )
        self.cache_table = device.allocate(table.size)
        device.upload(self.cache_table, table)
        device.wait()

    def address_of(self, offset: int) -> int:
        """Of a packed weight."""
        return (
            self.weights + offset
            if offset < BORROWED
            else self._borrowed_weights + offset - BORROWED
        )


def _upload_weights(device: Device, files: BuildFiles) -> int:
    """A piece at a time, because a Jetson's CPU and GPU share their memory."""

    def drop_pages(length: int) -> None:
        # NvMap fails rather than reclaim them.
        if device.gpu.integrated:
            drop_page_cache(files.path(PACKED_FILE), length)

    drop_pages(files.size(PACKED_FILE))
    address = device.allocate(max(files.size(PACKED_FILE), 1))
    for offset, piece in files.stream(PACKED_FILE):
        device.upload(address + offset, np.frombuffer(piece, np.uint8))
        device.wait()
        drop_pages(offset + len(piece))
    return address
