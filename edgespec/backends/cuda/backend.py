"""A step on the GPU: write its Step, replay one CUDA graph, and read the predictions."""

import ctypes
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.backends.cuda import arguments, launches, tuning
from edgespec.backends.cuda.driver import Device
from edgespec.backends.cuda.launches import LOGIT_ROWS, OperatorLaunches
from edgespec.backends.cuda.memory import ModelMemory, Needs, output_width, weight_offsets
from edgespec.backends.cuda.operands import EXPERTS_READ_AT, Operands, StepShape
from edgespec.backends.cursor import Cursor
from edgespec.backends.plan import Plan
from edgespec.native import binding
from edgespec.native.binding import ABSENT
from edgespec.sampling import Sampling
from edgespec.tree import MAX_CHUNK_ROWS, TOP_K, Predictions


class Walker(ABC):
    """Puts a model's operators on the device's stream. This is all that TensorRT replaces."""

    name: str
    #: Whether `enqueue` must run once before it can be captured.
    needs_warm_up = False

    @abstractmethod
    def enqueue(self, rows: int, dense_experts: bool) -> None:
        """`rows` is one of STEP_ROWS."""


class PlanWalker(Walker):
    name = "cuda"

    def __init__(self, device: Device, plan: Plan, needs: Needs, memory: ModelMemory) -> None:
        self._device, self._plan, self._capacity = device, plan, needs.capacity
        buffers = {number: device.allocate(size) for number, size in needs.buffer_bytes.items()}
        caches = iter(memory.caches)
        self._operators = [
            (
                op,
                Operands(
                    step=memory.step,
                    scratch=memory.scratch,
                    input=0 if op.kind == binding.EMBED else buffers[op.input],
                    residual=0 if op.residual == ABSENT else buffers[op.residual],
                    cache=next(caches) if op.kind == binding.TREE_ATTENTION else 0,
                    output=memory.logits if op.kind == binding.HEAD else buffers[op.output],
                    predictions=memory.predictions,
                    **{name: memory.weights + at for name, at in weight_offsets(op).items()},
                ),
            )
            for op in plan.operators
        ]

    def enqueue(self, rows: int, dense_experts: bool) -> None:
        gpu, cache_bits = self._device.gpu, self._plan.cache_bits
        shape = StepShape(gpu, rows, self._capacity, cache_bits, dense_experts)
        for op, operands in self._operators:
            for launch in OperatorLaunches(op, operands, shape).launches:
                self._device.launch(launch)


class GpuBackend(Backend):
    threads = 1
    on_gpu = True

    def __init__(
        self,
        device: Device,
        plan: Plan,
        memory: ModelMemory,
        walker: Walker,
        context: int,
        dense_experts: bool,
    ) -> None:
        """Needs the device to be current."""
        self.name, self.isa, self.context = walker.name, device.gpu.architecture, context
        self.gpu_name = device.gpu.name
        self.vocab_size = output_width(plan.operators[-1])
        self.experts = plan.experts
        self.prefill_rows = tuning.prefill_rows(device.gpu, bool(self.experts))
        self._device, self._memory = device, memory
        self._cursor = Cursor(context, self.vocab_size)
        self._in_flight = False

        self._step_bytes = device.allocate_pinned(ctypes.sizeof(arguments.Step))
        self._step = arguments.Step.from_buffer(self._step_bytes.data)
        results = device.allocate_pinned(MAX_CHUNK_ROWS * ctypes.sizeof(arguments.Prediction))
        self._results = results.view(np.int32).reshape(MAX_CHUNK_ROWS, 2 * TOP_K)
        self._experts_total, self._experts_before = device.allocate_pinned(4).view(np.uint32), 0
        self._choice = device.allocate_pinned(4 * (1 + self.vocab_size)).view(np.int32)
        self._choice_address = device.allocate(self._choice.nbytes)

        self._plan = plan
        self._keep = keep = launches.keep_launch(memory.step, memory.cache_table, plan.attentions)

        def enqueue(rows: int) -> None:
            device.upload(memory.step, self._step_bytes[: arguments.Step.tokens.offset + 4 * rows])
            device.launch(keep)
            walker.enqueue(rows, dense_experts)
            if self.experts:
                device.download(self._experts_total, memory.scratch + EXPERTS_READ_AT)
            device.download(self._results[:rows], memory.predictions)

        self._graphs = {}
        for rows in tuning.STEP_ROWS:
            if walker.needs_warm_up:
                enqueue(rows)
                device.wait()
            self._graphs[rows] = device.capture(functools.partial(enqueue, rows))

    def logits(self, row: int) -> NDArray[np.float32]:
        logits = np.empty(self.vocab_size, np.float32)
        with self._device.current():
            self._device.download(logits, self._logits_address(row))
            self._device.wait()
        return logits

    def experts_read(self) -> int:
        with self._device.current():
            return (int(self._experts_total[0]) - self._experts_before) % 2**32

    def keep(self, path: Sequence[int]) -> None:
        with self._device.current():
            past = self._cursor.length
            self._cursor.keep(path)
            # Nothing reads the cache before the next step, so that step's graph moves the rows.
            if len(path) and path[-1] != len(path) - 1:
                self._step.kept_past, self._step.kept_count = past, len(path)
                self._step.kept[: len(path)] = path

    def rewind(self, length: int) -> None:
        self._cursor.rewind(length)

    def split_bytes(self) -> int:
        return launches.packed_split_bytes(self._plan)

    def save_split(self, split: int, to: NDArray[np.uint8]) -> None:
        with self._device.current():
            self._cursor.check_reaches(split)
            self._copy_split(split, to, restores=False)

    def restore_split(self, length: int, saved: NDArray[np.uint8]) -> None:
        with self._device.current():
            self._copy_split(self._cursor.restore(length), saved, restores=True)

    def close(self) -> None:
        self._device.close()

    def read_bandwidth(self) -> float:
        device, memory = self._device, self._memory
        launch = launches.read_launch(memory.weights, memory.weight_bytes, self._choice_address)

        def seconds(repeats: int) -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                device.launch(launch)
            device.wait()
            return time.perf_counter() - start

        with device.current():
            seconds(1)
            # Enough repeats that the wait itself does not count.
            repeats = min(max(round(0.05 / seconds(1)), 1), 200)
            return memory.weight_bytes * repeats / min(seconds(repeats) for _ in range(3))

    def _run(
        self, tokens: Sequence[int], parents: Sequence[int] | None, first_logit_row: int
    ) -> Predictions:
        rows, step = len(tokens), self._step
        with self._device.current():
            if self._in_flight:
                self._finish_step()
            ancestors = self._cursor.begin(tokens, parents, first_logit_row)
            step.past, step.rows, step.first_logit_row = self._cursor.length, rows, first_logit_row
            step.tokens[:rows] = tokens
            step.is_chain = ancestors is None
            if ancestors is not None:
                step.ancestors[:rows] = ancestors
            self._experts_before = int(self._experts_total[0])
            graph = next(graph for size, graph in self._graphs.items() if size >= rows)
            self._device.replay(graph)
            self._in_flight = True
            self._finish_step()
        results = self._results[first_logit_row:rows]
        return Predictions(results[:, :TOP_K].copy(), results[:, TOP_K:].view(np.float32).copy())

    def _copy_split(self, split: int, host: NDArray[np.uint8], *, restores: bool) -> None:
        device, memory = self._device, self._memory
        if host.nbytes != self.split_bytes() or not host.flags.c_contiguous:
            raise ValueError("expected a contiguous array of a split's size")
        if self._in_flight:
            self._finish_step()
        # The last path is still waiting for a step to move it.
        device.upload(memory.step, self._step_bytes[: arguments.Step.tokens.offset])
        device.launch(self._keep)
        self._in_flight = True
        if restores:
            device.upload(memory.packed_split, host)
        table, packed = memory.cache_table, memory.packed_split
        device.launch(launches.copy_split_launch(table, packed, self._plan, split, restores))
        if not restores:
            device.download(host, packed)
        self._finish_step()

    def _finish_step(self) -> None:
        """Ctrl-C can come between a replay and its wait, and a path must be moved only once."""
        self._device.wait()
        self._step.kept_count, self._in_flight = 0, False

    def _sample(
        self, row: int, sampling: Sampling, position: int, penalised: NDArray[np.int32]
    ) -> int:
        device, count = self._device, penalised.size
        with device.current():
            launch = launches.sample_launch(
                sampling,
                position,
                self.vocab_size,
                self._logits_address(row),
                self._memory.scratch,
                self._choice_address,
                count,
            )
            if count:
                self._choice[1 : 1 + count] = penalised
                device.upload(self._choice_address, self._choice[: 1 + count])
            device.launch(launch)
            device.download(self._choice[:1], self._choice_address)
            device.wait()
            return int(self._choice[0])

    def _logits_address(self, row: int) -> int:
        self._cursor.check_has_logits(row)
        return self._memory.logits + 4 * self.vocab_size * (row % LOGIT_ROWS)
