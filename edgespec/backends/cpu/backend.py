import contextlib
import time
from collections.abc import Iterator, Sequence
from ctypes import c_int32
from typing import cast

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.backends.builder import Sharing
from edgespec.backends.cpu.governor import ThreadGovernor
from edgespec.backends.plan import Plan
from edgespec.native import binding
from edgespec.sampling import Rule
from edgespec.tree import MAX_TREE_ROWS, Predictions, StateRows


class CpuBackend(Backend):
    name = "cpu"
    # The int8 activations of this many rows stay in L2 while the weights stream past.
    prefill_rows = 128

    def __init__(
        self,
        plan: bytes,
        weights: NDArray[np.uint8],
        *,
        cache_bits: int,
        isa: str,
        threads: int,
        context: int,
        dense_experts: bool = False,
        state_width: int = 0,
        sharing: Sharing | None = None,
    ) -> None:
        self.plan = Plan(plan, cache_bits)
        self._target: CpuBackend | None = as_cpu(sharing.target) if sharing else None
        caches = sharing.caches if sharing else ()
        self._model: binding.CpuModel = binding.CpuModel(
            plan,
            weights,
            isa=isa,
            threads=threads,
            context=context,
            cache_bits=cache_bits,
            dense_experts=dense_experts,
            state_width=state_width,
            target=self._target._model if self._target else None,
            caches=[(as_cpu(owner)._model, count) for owner, count in caches],
        )
        self.isa, self.threads, self.context = isa, threads, context
        self.vocab_size = self._model.vocab_size
        self.weight_bytes = weights.size
        if self.plan.is_bidirectional:
            self.prefill_rows = MAX_TREE_ROWS
        self.experts = self.plan.experts
        self.governor, self._is_steady = ThreadGovernor(threads), False

    def logits(self, row: int) -> NDArray[np.float32]:
        return self._model.logits(row)

    def experts_read(self) -> int:
        return self._model.experts_read()

    def keep(self, path: Sequence[int]) -> None:
        self._model.keep(path)

    def rewind(self, length: int) -> int:
        return self._model.rewind(length)

    def snapshot_bytes(self) -> int:
        return self._model.snapshot_bytes()

    def save_snapshot(self, to: NDArray[np.uint8]) -> None:
        self._model.save_snapshot(to)

    def restore_snapshot(self, length: int, saved: NDArray[np.uint8]) -> None:
        self._model.restore_snapshot(length, saved)

    def kv_block_bytes(self) -> int:
        return self._model.kv_block_bytes()

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        self._model.save_kv_block(kv_block, to)

    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        self._model.restore_kv_block(length, saved)

    def read_states(self, start: int, count: int) -> NDArray[np.float32]:
        return self._model.read_states(start, count)

    def write_states(self, start: int, rows: NDArray[np.float32]) -> None:
        self._model.write_states(start, rows)

    def close(self) -> None:
        self._model.close()

    @contextlib.contextmanager
    def preemptible(self, flag: c_int32) -> Iterator[None]:
        self._model.watch(flag)
        try:
            yield
        finally:
            self._model.watch(None)

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        self._is_steady = True
        try:
            yield
        finally:
            self._is_steady = False

    def stream_weights(self, streams: int) -> None:
        """Only reads the weights, as `streams` sequences per thread: a step's speed limit."""
        self._model.use_threads(self.threads)
        self._model.stream_weights(streams)

    def read_bandwidth(self) -> float:
        def seconds(streams: int) -> float:
            start = time.perf_counter()
            self.stream_weights(streams)
            return time.perf_counter() - start

        return self.weight_bytes / min(seconds(streams) for streams in 3 * (1, 2, 4))

    def _run(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        states: StateRows,
        rule: Rule | None,
    ) -> Predictions:
        # The threads are the target's, and so is the choice of how many.
        if self._target:
            return self._model.step(tokens, parents, first_logit_row, states)
        # A prompt's phases are so long that a thread with part of a core still helps.
        if parents is None or self._is_steady:
            self._model.use_threads(self.threads)
            return self._model.step(tokens, parents, first_logit_row, states)
        self._model.use_threads(self.governor.threads)
        start, cpu_start = time.perf_counter(), self._model.cpu_seconds()
        predictions = self._model.step(tokens, parents, first_logit_row, states)
        cpu_seconds = self._model.cpu_seconds() - cpu_start
        self.governor.record(len(tokens), time.perf_counter() - start, cpu_seconds)
        return predictions


def as_cpu(backend: Backend) -> CpuBackend:
    """Programs that share anything have one builder."""
    return cast(CpuBackend, backend)
