"""Timing candidates on a real model's steps, and keeping those that gain."""

import hashlib
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgespec.backends.cuda import compiler
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.executor import PlanExecutor
from edgespec.backends.cuda.memory import MemoryPlan
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.cuda.tuning import Tuning
from edgespec.decoding.row_costs import grow_likely_tree, warm_up
from edgespec.errors import BackendError
from edgespec.sampling import GREEDY
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, Predictions, Tree
from edgespec.tuner.candidates import Contest

LEAST_GAIN = 0.02
_MOST_PAST = 1024
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 50


@dataclass(frozen=True)
class Gain:
    #: MAX_CHUNK_ROWS stands for a prompt.
    rows: int
    default_ms: float
    tuned_ms: float


class Search:
    """Whole steps are timed, so that the weights come from memory and not from L2."""

    def __init__(
        self,
        backend: GpuBackend,
        text: Sequence[int],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        assert isinstance(backend.executor, PlanExecutor)
        self._backend, self._executor, self._clock = backend, backend.executor, clock
        self._launch_digests: dict[StepShape, bytes] = {}
        self._past = min(_MOST_PAST, backend.context // 2)
        # One more row must fit behind the prompt.
        length = self._past + min(MAX_CHUNK_ROWS, backend.context - self._past - 1)
        tokens = list(itertools.islice(itertools.cycle(text), length))
        self._context, self._prompt = tokens[: self._past], tokens[self._past :]
        backend.rewind(0)
        backend.append(self._context)
        self._go_back = backend.bookmark(self._past)
        root = Tree.chain(self._prompt[:1])
        self._tree = grow_likely_tree(backend, root, MAX_TREE_ROWS, len(self._prompt))

    def run(
        self, contests: Sequence[Contest], seconds: float, progress: Callable[[int, int], None]
    ) -> Tuning:
        best, end = self._backend.tuning, self._clock() + seconds
        progress(0, len(contests))
        # All at once, since a contest alone would leave most cores idle, and let the clocks fall.
        self._load_kernels([each for contest in contests for each in contest.entrants(best)])
        warm_up(self._backend, self._tree.first(1))
        for done, contest in enumerate(contests):
            best = self._winner(contest, best, (end - self._clock()) / (len(contests) - done))
            progress(done + 1, len(contests))
        return best

    def gains(self, default: Tuning, tuned: Tuning) -> list[Gain]:
        """Measured afresh, since a winner's own times flatter it."""
        medians = {rows: self._medians([default, tuned], rows, 0) for rows in sorted(tuned.steps)}
        return [Gain(rows, 1e3 * old, 1e3 * new) for rows, (old, new) in medians.items()]

    def _winner(self, contest: Contest, best: Tuning, seconds: float) -> Tuning:
        distinct: dict[object, Tuning] = {}
        for tuning in (best, *contest.entrants(best)):
            distinct.setdefault(self._work_of(tuning, contest.rows), tuning)
        if len(field := list(distinct.values())) == 1:
            return best
        medians = self._medians(field, contest.rows, seconds)
        fastest = medians.index(min(medians))
        # Of so many contests, noise would win some. So a winner must win twice.
        if not _gains(medians[0], medians[fastest]):
            return best
        if not _gains(*self._medians([best, field[fastest]], contest.rows, seconds / 2)):
            return best
        if not contest.moves_bits:
            self._require_equal_bits(contest, best, field[fastest])
        return field[fastest]

    def _require_equal_bits(self, contest: Contest, *tunings: Tuning) -> None:
        if len({self.bits(tuning, contest.rows) for tuning in tunings}) > 1:
            raise BackendError(
                f"The setting {contest.setting} changes the logits of {contest.rows} rows on this "
                "GPU, so nothing is stored; report a bug, with the file from `edgespec selftest`."
            )

    def _work_of(self, tuning: Tuning, rows: int) -> object:
        """Equal for tunings that do the same on this GPU."""
        shape = self._backend.shape(tuning, tuning.graph_for(rows))
        overlaps = shape.tuning.overlaps and shape.gpu.overlaps_kernels
        if shape not in self._launch_digests:
            launches = itertools.chain(*self._executor.launches(shape))
            facts = [(each.kernel, each.grid, bytes(each.arguments)) for each in launches]
            self._launch_digests[shape] = hashlib.sha256(repr(facts).encode()).digest()
        chunk = min(tuning.prefill_rows, len(self._prompt))
        return self._launch_digests[shape], overlaps, chunk, tuning.spin_s

    def _medians(self, field: list[Tuning], rows: int, seconds: float) -> list[float]:
        self._load_kernels(field)
        for tuning in field:
            self._step(tuning, rows)  # which captures its graph
            self._undo(rows)
        times: list[list[float]] = [[] for _ in field]
        end = self._clock() + seconds
        # They take turns, so that a change of clocks or load reaches all alike.
        for done in range(_MOST_ROUNDS):
            if done >= _LEAST_ROUNDS and self._clock() >= end:
                break
            for tuning, own in zip(field, times, strict=True):
                start = self._clock()
                self._step(tuning, rows)
                own.append(self._clock() - start)
                self._undo(rows)
        return [statistics.median(own) for own in times]

    def _load_kernels(self, field: list[Tuning]) -> None:
        backend, device = self._backend, self._backend.device
        is_dense = backend.shape(backend.tuning, 1).dense_experts
        needed = MemoryPlan.of(backend.plan, device.gpu, 1, field, is_dense).launches
        if not (missing := set(needed) - device.kernels):
            return
        with device.current():
            for name, cubin in compiler.compile_kernels(missing, device.gpu.architecture).items():
                device.load_kernel(name, cubin.symbol, cubin.image)

    def _step(self, tuning: Tuning, rows: int) -> list[Predictions]:
        backend, predictions = self._backend, []
        backend.retune(tuning)
        if rows < MAX_CHUNK_ROWS:
            return [backend.verify(self._tree.first(rows), GREEDY)]
        for start in range(0, len(self._prompt), backend.prefill_rows):
            chunk = self._prompt[start : start + backend.prefill_rows]
            predictions.append(backend.prefill(chunk, 0))
            backend.keep(range(len(chunk)))
        return predictions

    def _undo(self, rows: int) -> None:
        """Only a prompt is kept. This is not timed, since it may upload a recurrent state."""
        if rows == MAX_CHUNK_ROWS:
            self._go_back()

    def bits(self, tuning: Tuning, rows: int) -> bytes:
        """A digest of such a step's predictions and logits. A prompt's are those of a next row."""
        backend, tree = self._backend, self._tree.first(1 if rows == MAX_CHUNK_ROWS else rows)
        self._load_kernels([tuning])
        predictions = self._step(tuning, rows)
        backend.verify(tree)
        arrays = [
            *(each.ids for each in predictions),
            *(each.probabilities for each in predictions),
            *map(backend.logits, range(len(tree))),
        ]
        self._undo(rows)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()


def _gains(before: float, after: float) -> bool:
    return after <= before * (1 - LEAST_GAIN)
