"""A step on the GPU: write its Step, replay one CUDA graph, wait once, and read what it chose."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.backends.cuda import arguments, bandwidth, kv_cache
from edgespec.backends.cuda.chooser import Chooser
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.executor import Executor
from edgespec.backends.cuda.layout import FLOAT_BYTES, Layout
from edgespec.backends.cuda.memory import PREDICTIONS_AT, RESULT_BYTES, ModelMemory
from edgespec.backends.cuda.operands import EXPERTS_READ_AT, StepShape
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.cursor import Cursor
from edgespec.backends.plan import Plan
from edgespec.sampling import Rule
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, TOP_K, Predictions, Tree

#: As the length of the host's copy of the path. Every graph that moves rows overwrites it.
_NOT_MOVED = -1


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
    ) -> None:
        """Needs the device to be current."""
        self.name, self.isa, self.context = executor.name, device.gpu.architecture, context
        self.gpu_name, self.experts = device.gpu.name, plan.experts
        self.vocab_size = plan.operators[-1].output.width
        self.device, self.plan, self.memory, self.executor = device, plan, memory, executor
        self.shape = StepShape.of(device.gpu, memory.capacity, plan.cache_bits, dense_experts)
        self._has_planes = Layout.of(plan.operators[-1].weight).has_planes
        self._cursor = Cursor(context, self.vocab_size)
        self._in_flight = False
        self._chosen: dict[int, int] = {}

        self._step_bytes = device.allocate_pinned(ctypes.sizeof(arguments.Step))
        self._step = arguments.Step.from_buffer(self._step_bytes.data)
        self._step.rule.root = -1
        self._result_bytes = device.allocate_pinned(RESULT_BYTES)
        self._path = arguments.Path.from_buffer(self._result_bytes.data)
        self._results = (
            self._result_bytes[PREDICTIONS_AT:].view(np.int32).reshape(MAX_CHUNK_ROWS, -1)
        )
        self._experts_total, self._experts_before = device.allocate_pinned(4).view(np.uint32), 0
        self._keep = kv_cache.keep_launch(memory.step, memory.cache_table, plan.attentions)
        addresses = {
            name: getattr(memory, name) for name in ("step", "logits", "predictions", "path")
        }
        self._chooser = Chooser(device, self.vocab_size, context, memory.scratch, **addresses)

        self._keep_alone = device.capture(self._enqueue_keep_alone)
        self._graphs: dict[StepShape, Any] = {}
        self.retune(tuning)
        for rows in tuning.steps:
            self._graph(self.shape(tuning, rows))

    def retune(self, tuning: Tuning) -> None:
        """To one that it was opened for. A graph is captured at its first use, and then kept."""
        self.tuning, self.prefill_rows = tuning, tuning.prefill_rows

    def prefill(
        self, tokens: Sequence[int], first_logit_row: int, rule: Rule | None = None
    ) -> Predictions:
        self._last_step = first_logit_row, self._run(tokens, None, first_logit_row, rule)
        return self._last_step[1]

    def verify(self, tree: Tree, rule: Rule | None = None) -> Predictions:
        self._last_step = 0, self._run(tree.tokens, tree.parents, 0, rule)
        return self._last_step[1]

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
            # Nothing reads the cache before the next step, so that step's graph moves the rows.
            if len(path) and path[-1] != len(path) - 1:
                self._step.kept[: len(path)], self._path.length = path, _NOT_MOVED
                self._step.kept_past, self._step.kept_count = past, len(path)

    def rewind(self, length: int) -> None:
        self._cursor.rewind(length)

    def kv_block_bytes(self) -> int:
        return kv_cache.packed_kv_block_bytes(self.plan)

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        with self.device.current():
            self._cursor.check_reaches(kv_block)
            self._copy_kv_block(kv_block, to, restores=False)

    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        with self.device.current():
            self._copy_kv_block(self._cursor.restore(length), saved, restores=True)

    def close(self) -> None:
        self.device.close()

    def read_bandwidth(self) -> float:
        return bandwidth.read_bandwidth(self.device, self.memory.weights, self.memory.weight_bytes)

    def _enqueue_keep_alone(self) -> None:
        self.device.upload(self.memory.step, self._step_bytes[: arguments.Step.tokens.offset])
        self.device.launch(self._keep)
        self.device.download(self._result_bytes[: arguments.Path.rows.offset], self.memory.path)

    def _graph(self, shape: StepShape) -> Any:
        device, memory, rows = self.device, self.memory, shape.rows

        def enqueue() -> None:
            device.upload(memory.step, self._step_bytes[: arguments.Step.tokens.offset + 4 * rows])
            device.launch(self._keep)
            self.executor.enqueue(shape)
            for launch in self._chooser.launches(rows, shape.tuning.overlaps):
                device.launch(launch)
            if self.experts:
                device.download(self._experts_total, memory.scratch + EXPERTS_READ_AT)
            size = PREDICTIONS_AT + rows * ctypes.sizeof(arguments.Prediction)
            device.download(self._result_bytes[:size], memory.path)

        if shape not in self._graphs:
            if self.executor.needs_warm_up:
                enqueue()
                device.wait()
            self._graphs[shape] = device.capture(enqueue)
        return self._graphs[shape]

    def _run(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        rule: Rule | None = None,
    ) -> Predictions:
        device, rows, step, path = self.device, len(tokens), self._step, self._path
        with device.current():
            if self._in_flight:
                self._finish_step()
            self._chosen = {}
            ancestors = self._cursor.begin(tokens, parents, first_logit_row)
            rule = rule if first_logit_row < rows else None
            step.past, step.rows, step.first_logit_row = self._cursor.length, rows, first_logit_row
            step.tokens[:rows] = tokens
            step.is_chain = ancestors is None
            if ancestors is not None:
                step.ancestors[:rows] = ancestors
            step.is_coarse = bool(
                self._has_planes and parents and rule and rule.needs_only_the_best
            )
            if step.is_coarse:
                self._cursor.drop_logits()
            step.rule = self._chooser.describe(rule, root=0 if parents else rows - 1)
            self._experts_before = int(self._experts_total[0])
            shape = self.shape(self.tuning, self.tuning.graph_for(rows))
            self._in_flight = True
            device.replay(self._graph(shape))
            if rule and rule.masks:
                tree = Tree(list(tokens), list(parents)) if parents else Tree.chain([tokens[-1]])
                self._chooser.choose_under_masks(rule, tree, shape.rows, shape.tuning.overlaps)
                device.download(self._result_bytes[:PREDICTIONS_AT], self.memory.path)
            self._finish_step()
            self._chosen = dict(zip(path.rows[: path.length], path.tokens, strict=False))
            results = self._results[first_logit_row:rows]
            return Predictions(
                results[:, :TOP_K].copy(), results[:, TOP_K:].view(np.float32).copy()
            )

    def _copy_kv_block(self, kv_block: int, host: NDArray[np.uint8], *, restores: bool) -> None:
        device, memory = self.device, self.memory
        if host.nbytes != self.kv_block_bytes() or not host.flags.c_contiguous:
            raise ValueError("expected a contiguous array of a KV block's size")
        if self._in_flight:
            self._finish_step()
        # The last path is still waiting for a step to move it.
        self._in_flight = True
        device.replay(self._keep_alone)
        if restores:
            device.upload(memory.packed_kv_block, host)
        table, packed = memory.cache_table, memory.packed_kv_block
        device.launch(kv_cache.copy_kv_block_launch(table, packed, self.plan, kv_block, restores))
        if not restores:
            device.download(host, packed)
        self._finish_step()

    def _finish_step(self) -> None:
        """Ctrl-C can come just before or after a replay, and a path must be moved exactly once."""
        self.device.wait(self.tuning.spin_s)
        if self._path.length != _NOT_MOVED:
            self._step.kept_count = 0
        self._in_flight = False
