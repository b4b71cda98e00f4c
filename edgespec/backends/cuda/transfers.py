"""What a step's graph copies in and out, and the kept path that waits to be moved."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.cuda import arguments, kv_cache
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.layout import FLOAT_BYTES
from edgespec.backends.cuda.memory import PREDICTIONS_AT, RESULT_BYTES, ModelMemory
from edgespec.backends.plan import Plan
from edgespec.bundle.ops import Input
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS

#: Of a Step, the part that describes the kept path; and of the results, what shows that it moved.
PATH_STEP_BYTES, PATH_RESULT_BYTES = arguments.Step.tokens.offset, arguments.Path.rows.offset
#: As the length of the host's copy of the path. Every graph that moves rows overwrites it.
_NOT_MOVED = -1


class Transfers:
    def __init__(self, device: Device, plan: Plan, memory: ModelMemory) -> None:
        self._device, self._memory = device, memory
        self.step_bytes = device.allocate_pinned(ctypes.sizeof(arguments.Step))
        self.step = arguments.Step.from_buffer(self.step_bytes.data)
        self.step.rule.root = self.step.destination = -1
        self._result_bytes = device.allocate_pinned(RESULT_BYTES)
        self.path = arguments.Path.from_buffer(self._result_bytes.data)
        self.predictions = (
            self._result_bytes[PREDICTIONS_AT:].view(np.int32).reshape(MAX_CHUNK_ROWS, -1)
        )
        self.keep_launch = kv_cache.keep_launch(memory.step, memory.cache_table, plan)
        is_given_rows = memory.owns_states and any(op.kind is Input for op in plan.operators)
        size = FLOAT_BYTES * MAX_TREE_ROWS * memory.state_width
        self._staging = device.allocate_pinned(size) if is_given_rows else np.empty(0, np.uint8)
        self._is_staging = False
        #: Whether a graph that uses these may still be running.
        self.in_flight = False

    def upload_step(self, size: int) -> None:
        self._device.upload(self._memory.step, self.step_bytes[:size])

    def upload_states(self, address: int, rows: NDArray[np.float32]) -> None:
        """The rows that a model is given for a tree go ahead of its graph, with no wait between."""
        if self._is_staging or rows.nbytes > self._staging.size:
            self._device.upload(address, rows)
            self._device.wait()
            return
        staged, self._is_staging = self._staging[: rows.nbytes], True
        staged[:] = rows.ravel().view(np.uint8)
        self._device.upload(address, staged)

    def download_results(self, size: int) -> None:
        self._device.download(self._result_bytes[:size], self._memory.path)

    def defer_keep(self, past: int, path: Sequence[int]) -> None:
        """The next graph that uses the cache moves the rows, be it a borrower's."""
        self.step.kept[: len(path)], self.path.length = path, _NOT_MOVED
        self.step.kept_past, self.step.kept_count = past, len(path)

    def defer_replay(self, path: Sequence[int]) -> None:
        """The last step's side becomes the kept one. A chunk's has its last state already."""
        step, count = self.step, len(path) if len(path) <= MAX_TREE_ROWS else 0
        step.replayed[:count] = path[:count]
        step.kept_side, step.replayed_count = 1 - step.kept_side, count

    def note_idle(self) -> None:
        """Ctrl-C can come just before or after a replay, and a path must be moved exactly once."""
        if self.path.length != _NOT_MOVED:
            self.step.kept_count = 0
        self.in_flight = self._is_staging = False
