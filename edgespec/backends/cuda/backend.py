"""A step on the GPU: write its Step, replay one CUDA graph, wait once, and read what it chose."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.backends.cuda import arguments, bandwidth, kv_cache
from edgespec.backends.cuda.chooser import Chooser
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.executor import Executor
from edgespec.backends.cuda.layout import FLOAT_BYTES, Layout
from edgespec.backends.cuda.memory import PREDICTIONS_AT, ModelMemory
from edgespec.backends.cuda.operands import EXPERTS_READ_AT, StepShape
from edgespec.backends.cuda.snapshots import Snapshots
from edgespec.backends.cuda.transfers import PATH_RESULT_BYTES, PATH_STEP_BYTES, Transfers
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.cursor import Cursor, check_new_states, check_state_rows
from edgespec.backends.plan import Plan
from edgespec.bundle.ops import SharedAttention, TreeAttention
from edgespec.sampling import Rule
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, TOP_K, Predictions, StateRows, Tree


class GpuBackend(Backend):
    threads = 1
    on_gpu = True

    def __init__(
        self,
        device: Device,
        plan: Plan,
        memory: ModelMemory,
        executor: Executor,
        context: int,
        dense_experts: bool,
        tuning: Tuning,
        *,
        chooses_tokens: bool,
        lenders: "Sequence[GpuBackend]",
    ) -> None:
        """Needs the device to be current. `lenders` are those whose caches it uses."""
        self.name, self.isa, self.context = executor.name, device.gpu.architecture, context
        self.gpu_name, self.experts = device.gpu.name, plan.experts
        self.vocab_size = plan.vocab_size
        self.device, self.plan, self.memory, self.executor = device, plan, memory, executor
        self.shape = StepShape.of(
            device.gpu, memory.capacity, plan.cache_bits, dense_experts, memory.state_width
        )
        self._has_planes = bool(self.vocab_size) and Layout.of(plan.operators[-1].weight).has_planes
        self._uses_states = plan.state_width > 0
        self._cursor: Cursor = Cursor(
            context,
            plan.embedded_ids,
            has_head=bool(self.vocab_size),
            is_bidirectional=plan.is_bidirectional,
            lenders=[lender._cursor for lender in lenders],
            is_recurrent=plan.is_recurrent,
        )
        self._snapshots = Snapshots(device, plan, memory)
        # Whole layers then follow the last cache, which a prompt needs only for its logits.
        self._shares_caches = any(
            op.kind is SharedAttention and not op.past_only for op in plan.operators
        )
        self._chosen: dict[int, int] = {}

        self._own: Transfers = Transfers(device, plan, memory)
        # TensorRT's warm-up writes a row, which must not be one that a lender has kept.
        self._own.step.past = self._cursor.length
        self._lent = [lender._own for lender in lenders]
        # Collecting a lender would free its cache, and closing one closes this first.
        self._lenders = lenders
        for lender in lenders:
            lender.device.on_close(device.close)
        self._experts_total, self._experts_before = device.allocate_pinned(4).view(np.uint32), 0
        addresses = {
            name: getattr(memory, name) for name in ("step", "logits", "predictions", "path")
        }
        self._chooser = None
        if chooses_tokens:
            self._chooser = Chooser(device, self.vocab_size, context, memory.scratch, **addresses)

        self._keep_alone = device.capture(self._enqueue_keep_alone)
        self._graphs: dict[StepShape, Any] = {}
        self.retune(tuning)
        for rows in tuning.steps:
            self._graph(self.shape(tuning, rows))
        if self._shares_caches and MAX_CHUNK_ROWS in tuning.steps:
            self._graph(replace(self.shape(tuning, MAX_CHUNK_ROWS), only_fills_caches=True))

    def retune(self, tuning: Tuning) -> None:
        """To one that it was opened for. A graph is captured at its first use, and then kept."""
        self.tuning, self.prefill_rows = tuning, tuning.prefill_rows

    def chosen(self, row: int) -> int | None:
        return self._chosen.get(row)

    def logits(self, row: int) -> NDArray[np.float32]:
        logits = np.empty(self.vocab_size, np.float32)
        with self.device.current():
            self._cursor.check_has_logits(row)
            at = FLOAT_BYTES * self.vocab_size * (row % MAX_TREE_ROWS)
            self.device.download(logits, self.memory.logits + at)
            self.device.wait()
        return logits

    def experts_read(self) -> int:
        with self.device.current():
            return (int(self._experts_total[0]) - self._experts_before) % 2**32

    def keep(self, path: Sequence[int]) -> None:
        with self.device.current():
            past = self._cursor.length
            self._cursor.keep(path)
            if len(path) and path[-1] != len(path) - 1:
                self._own.defer_keep(past, path)
            if len(path) and self._snapshots.nbytes:
                self._own.defer_replay(path)

    def rewind(self, length: int) -> int:
        return self._cursor.rewind(length)

    def snapshot_bytes(self) -> int:
        return self._snapshots.nbytes

    def save_snapshot(self, to: NDArray[np.uint8]) -> None:
        with self.device.current():
            self._snapshots.check(to)
            self._cursor.save_snapshot()
            self._finish_interrupted_step()
            self._own.step.past = self._cursor.length
            self._start_step()
            self._own.upload_step(PATH_STEP_BYTES)
            self._snapshots.save(self._own.step.kept_side, to)
            self._finish_step()

    def restore_snapshot(self, length: int, saved: NDArray[np.uint8]) -> None:
        with self.device.current():
            self._snapshots.check(saved)
            self._cursor.restore_snapshot(length)
            self._finish_interrupted_step()
            self._own.step.replayed_count = 0
            self._snapshots.restore(self._own.step.kept_side, saved)
            self.device.wait()

    def kv_block_bytes(self) -> int:
        return kv_cache.packed_kv_block_bytes(self.plan)

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        with self.device.current():
            self._cursor.check_reaches(kv_block)
            self._copy_kv_block(kv_block, to, restores=False)

    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        with self.device.current():
            self._copy_kv_block(self._cursor.restore(length), saved, restores=True)

    def read_states(self, start: int, count: int) -> NDArray[np.float32]:
        with self.device.current():
            check_state_rows(start, count)
            rows = np.empty((count, self.memory.state_width), np.float32)
            if rows.size:
                self.device.download(rows, self._state_row(start))
                self.device.wait()
        return rows

    def write_states(self, start: int, rows: NDArray[np.float32]) -> None:
        with self.device.current():
            check_new_states(start, rows, self.memory.state_width)
            if rows.size:
                self._own.upload_states(self._state_row(start), rows)

    def caches_to_lend(self) -> list[tuple[kv_cache.Form, int]]:
        """The form and the address of each KV cache."""
        self._cursor.check_owns_cache()
        pairs = zip(self.plan.operators, self.memory.cache_addresses, strict=True)
        bits = self.plan.cache_bits
        return [(kv_cache.cache_form(op, bits), at) for op, at in pairs if op.kind is TreeAttention]

    def close(self) -> None:
        self.device.close()

    def read_bandwidth(self) -> float:
        return bandwidth.read_bandwidth(self.device, self.memory.weights, self.memory.weight_bytes)

    def _enqueue_keep_alone(self) -> None:
        self._own.upload_step(PATH_STEP_BYTES)
        self.device.launch(self._own.keep_launch)
        self._own.download_results(PATH_RESULT_BYTES)

    def _enqueue_step(self, shape: StepShape) -> None:
        """A lender's kept path is moved first, since this step's rows take the slots after it."""
        device, own, rows = self.device, self._own, shape.rows
        last = arguments.Step.sources if self._uses_states else arguments.Step.tokens
        own.upload_step(last.offset + 4 * rows)
        for lent in self._lent:
            lent.upload_step(PATH_STEP_BYTES)
        for keeper in self._lent or [own]:
            device.launch(keeper.keep_launch)
        self.executor.enqueue(shape)
        for launch in self._chooser.launches(rows, shape.tuning.overlaps) if self._chooser else ():
            device.launch(launch)
        if self.experts:
            device.download(self._experts_total, self.memory.scratch + EXPERTS_READ_AT)
        size = PREDICTIONS_AT + rows * ctypes.sizeof(arguments.Prediction)
        own.download_results(size if self.vocab_size else PATH_RESULT_BYTES)
        for lent in self._lent:
            lent.download_results(PATH_RESULT_BYTES)

    def _graph(self, shape: StepShape) -> Any:
        if shape not in self._graphs:
            if self.executor.needs_warm_up:
                self._start_step()
                self._enqueue_step(shape)
                self._finish_step()
            self._graphs[shape] = self.device.capture(lambda: self._enqueue_step(shape))
        return self._graphs[shape]

    def _run(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        states: StateRows,
        rule: Rule | None,
    ) -> Predictions:
        if parents is not None and first_logit_row:
            # In a tree, the device chooses from the root on.
            rule = None
        device, chooser, own, rows = self.device, self._chooser, self._own, len(tokens)
        step, path = own.step, own.path
        with device.current():
            self._finish_interrupted_step()
            self._chosen = {}
            ancestors = self._cursor.begin(tokens, parents, first_logit_row, states)
            rule = rule if chooser and first_logit_row < rows else None
            step.past, step.rows, step.first_logit_row = self._cursor.length, rows, first_logit_row
            step.tokens[:rows] = tokens
            if self._uses_states:
                step.sources[:rows] = states.sources if len(states.sources) else [-1] * rows
                step.destination = -1 if states.destination is None else states.destination
            step.is_chain, step.is_image = ancestors is None, states.is_image
            if ancestors is not None:
                step.ancestors[:rows] = ancestors
            step.is_coarse = bool(
                self._has_planes and parents and rule and rule.needs_only_the_best
            )
            if step.is_coarse:
                self._cursor.drop_logits()
            if chooser:
                step.rule = chooser.describe(rule, root=0 if parents else rows - 1)
            self._experts_before = int(self._experts_total[0])
            shape = self.shape(self.tuning, self.tuning.graph_for(rows))
            if self._shares_caches and MAX_TREE_ROWS < rows == first_logit_row:
                shape = replace(shape, only_fills_caches=states.destination is None)
            graph = self._graph(shape)
            self._start_step()
            device.replay(graph)
            if chooser and rule and rule.masks:
                tree = Tree(list(tokens), list(parents)) if parents else Tree.chain([tokens[-1]])
                chooser.choose_under_masks(rule, tree, shape.rows, shape.tuning.overlaps)
                own.download_results(PREDICTIONS_AT)
            self._finish_step()
            self._chosen = dict(zip(path.rows[: path.length], path.tokens, strict=False))
            results = own.predictions[first_logit_row:rows]
            return Predictions(
                results[:, :TOP_K].copy(), results[:, TOP_K:].view(np.float32).copy()
            )

    def _copy_kv_block(self, kv_block: int, host: NDArray[np.uint8], *, restores: bool) -> None:
        device, memory = self.device, self.memory
        if host.nbytes != self.kv_block_bytes() or not host.flags.c_contiguous:
            raise ValueError("expected a contiguous array of a KV block's size")
        if not host.nbytes:
            return
        self._finish_interrupted_step()
        # The last path is still waiting for a step to move it.
        self._start_step()
        device.replay(self._keep_alone)
        if restores:
            device.upload(memory.packed_kv_block, host)
        table, packed = memory.cache_table, memory.packed_kv_block
        device.launch(kv_cache.copy_kv_block_launch(table, packed, self.plan, kv_block, restores))
        if not restores:
            device.download(host, packed)
        self._finish_step()

    def _state_row(self, row: int) -> int:
        return self.memory.states + FLOAT_BYTES * self.memory.state_width * row

    def _start_step(self) -> None:
        for transfers in (self._own, *self._lent):
            transfers.in_flight = True

    def _finish_interrupted_step(self) -> None:
        if any(transfers.in_flight for transfers in (self._own, *self._lent)):
            self._finish_step()

    def _finish_step(self) -> None:
        self.device.wait(self.tuning.spin_s)
        for transfers in (self._own, *self._lent):
            transfers.note_idle()


def as_gpu(backend: Backend) -> GpuBackend:
    """Programs that share anything have one builder, or its fallback."""
    return cast(GpuBackend, backend)
