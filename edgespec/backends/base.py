"""What decoding asks of a backend."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import c_int32
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.mapped_table import MappedTable
from edgespec.errors import BackendError
from edgespec.native import binding
from edgespec.plural import counted
from edgespec.sampling import Rule, Sampling
from edgespec.tree import (
    FIRST_GIVEN_ROW,
    MAX_CHUNK_ROWS,
    MAX_TREE_ROWS,
    NO_STATES,
    Predictions,
    StateRows,
    Tree,
)

# Attention sums each KV block apart, so checks must cross the end of one.
KV_BLOCK_TOKENS = 128


def cache_slots(context: int) -> int:
    """Whole KV blocks. A tree takes a slot per row, so it may reach past the last position."""
    slots = context + MAX_TREE_ROWS
    return slots + -slots % KV_BLOCK_TOKENS


class Backend(ABC):
    """A model and its KV cache. A step computes rows after the cache; only `keep` adds to it.

    A row's result depends on its token, its position and its ancestors, and on nothing else.
    A draft head's program is one too. If it has no Head, it must be asked for no logits.
    """

    name: str
    #: The instruction set, the GPU's architecture, or the library's provider.
    isa: str
    threads: int
    context: int
    vocab_size: int
    #: The chunk length at which prefill is fastest.
    prefill_rows: int
    #: Where measurements of this build, with these settings, may be cached.
    measurements_path: Path | None = None
    #: Whether the promise above holds to the last bit.
    exact = True
    on_gpu = False
    gpu_name: str | None = None
    #: Whether `edgespec tune` chose its launches.
    is_tuned = False
    #: Routed experts, over all layers.
    experts = 0
    #: Of a MappedEmbed. Each step gives its rows to the plan's Input.
    table: MappedTable | None = None
    _last_step: tuple[int, Predictions]

    @property
    def hardware(self) -> str:
        """What runs the model, in a few words."""
        return self.gpu_name or f"{self.isa}, {counted(self.threads, 'thread')}"

    def prefill(
        self,
        tokens: Sequence[int],
        first_logit_row: int,
        rule: Rule | None = None,
        states: StateRows = NO_STATES,
    ) -> Predictions:
        """Runs a chain of up to 512 rows. Predicts for the rows from `first_logit_row` on.

        A `rule` is for the token after the last row. A recurrent model keeps all rows or none.
        """
        states = self._with_table_rows(tokens, states)
        self._last_step = first_logit_row, self._run(tokens, None, first_logit_row, states, rule)
        return self._last_step[1]

    def verify(
        self,
        tree: Tree,
        rule: Rule | None = None,
        states: StateRows = NO_STATES,
        first_logit_row: int = 0,
    ) -> Predictions:
        """Runs a tree of up to 64 rows. Plain decoding is a tree of one."""
        states = self._with_table_rows(tree.tokens, states)
        self._last_step = (
            first_logit_row,
            self._run(tree.tokens, tree.parents, first_logit_row, states, rule),
        )
        return self._last_step[1]

    def _with_table_rows(self, tokens: Sequence[int], states: StateRows) -> StateRows:
        if self.table is None or not 0 < len(tokens) <= MAX_CHUNK_ROWS:
            return states
        looked_up = self.table.rows(tokens)
        # An image's rows are there already, in the columns after the table's.
        rows = self.read_states(FIRST_GIVEN_ROW, len(states.sources))
        rows = rows if len(rows) else np.zeros((len(tokens), rows.shape[1]), np.float32)
        rows[:, : looked_up.shape[1]] = looked_up
        self.write_states(FIRST_GIVEN_ROW, rows)
        return replace(states, sources=range(FIRST_GIVEN_ROW, FIRST_GIVEN_ROW + len(rows)))

    def preemptible(self, flag: c_int32) -> contextlib.AbstractContextManager[None]:
        """Within it, a step may raise PreemptedError once any thread has set `flag`."""
        return contextlib.nullcontext()

    def chosen(self, row: int) -> int | None:
        """The token after a row, if the last step has already chosen it by its rule."""
        return None

    def choose(
        self,
        row: int,
        sampling: Sampling,
        position: int,
        penalised: NDArray[np.int32],
        drafted: Sequence[int] = (),
        cactus_delta: float = 0.0,
        changed_logits: NDArray[np.float32] | None = None,
    ) -> int:
        """The token at `position`, from the logits of a row of the last step.

        With a `cactus_delta`, the `drafted` tokens are likelier than the model says.
        """
        self.check_finite(row)
        if changed_logits is None and sampling.temperature == 0 and penalised.size == 0:
            first_logit_row, predictions = self._last_step
            return int(predictions.ids[row - first_logit_row, 0])
        logits = self.logits(row) if changed_logits is None else changed_logits
        record = binding.SamplingRecord(**vars(sampling))
        return binding.sample(logits, record, position, penalised, drafted, cactus_delta)

    def check_finite(self, row: int) -> None:
        """Only for rows that are used: a draft that is never accepted must not stop the answer."""
        first_logit_row, predictions = self._last_step
        if math.isnan(predictions.probabilities[row - first_logit_row, 0]):
            raise BackendError(
                "The model computed a logit that is NaN or infinite, so no token was chosen; "
                "check the checkpoint's weights and export it again."
            )

    @abstractmethod
    def _run(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        states: StateRows,
        rule: Rule | None,
    ) -> Predictions:
        """Without `parents`, the rows are a chain. A backend may leave the `rule` to `choose`."""

    @abstractmethod
    def logits(self, row: int) -> NDArray[np.float32]:
        """Of a row of the last step: any of a tree, or one of the last 16 of a chain."""

    @abstractmethod
    def experts_read(self) -> int:
        """By the last step, over all layers."""

    @abstractmethod
    def keep(self, path: Sequence[int]) -> None:
        """Appends these rows of the last step, root first, to the cache."""

    @abstractmethod
    def rewind(self, length: int) -> int:
        """Forgets all but the first `length` tokens of the cache. Returns the length it reached.

        A recurrent state cannot be undone. So it reaches 0, unless it is at `length` already.
        """

    def snapshot_bytes(self) -> int:
        """Of the recurrent state. 0 if the model has none."""
        return 0

    def save_snapshot(self, to: NDArray[np.uint8]) -> None:
        """Copies the recurrent state after the kept tokens. The last step can no longer be kept."""
        raise NotImplementedError

    def restore_snapshot(self, length: int, saved: NDArray[np.uint8]) -> None:
        """Puts back the state after `length` tokens, and ends the cache there.

        The KV cache must hold at least those tokens.
        """
        raise NotImplementedError

    @abstractmethod
    def kv_block_bytes(self) -> int:
        """Of the keys and values of KV_BLOCK_TOKENS positions."""

    @abstractmethod
    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        """Copies a KV block of the cache, which may be partly filled."""

    @abstractmethod
    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        """Puts back the KV block with the last of `length` tokens, and ends the cache there.

        A recurrent model then has no state, until a snapshot is restored or it is rewound.
        """

    @abstractmethod
    def read_states(self, start: int, count: int) -> NDArray[np.float32]:
        """Rows of the buffer of hidden states, which starts as zeros."""

    @abstractmethod
    def write_states(self, start: int, rows: NDArray[np.float32]) -> None:
        """Whole rows, of a contiguous array."""

    @abstractmethod
    def close(self) -> None:
        """Frees the memory and the threads."""

    def steady(self) -> contextlib.AbstractContextManager[None]:
        """Within it, the backend does not adapt to its times, so that they can be compared."""
        return contextlib.nullcontext()

    def read_bandwidth(self) -> float | None:
        """Bytes per second when the weights are only read: the speed limit of a step."""
        return None

    def bookmark(self, length: int) -> Callable[[], object]:
        """The cache holds `length` tokens. The result goes back to them, on any model."""
        if not self.snapshot_bytes():
            return functools.partial(self.rewind, length)
        saved = np.empty(self.snapshot_bytes(), np.uint8)
        self.save_snapshot(saved)
        return functools.partial(self.restore_snapshot, length, saved)

    def append(self, tokens: Sequence[int]) -> None:
        """Adds any number of tokens to the cache, and predicts nothing."""
        for start in range(0, len(tokens), self.prefill_rows):
            chunk = tokens[start : start + self.prefill_rows]
            self.prefill(chunk, len(chunk))
            self.keep(range(len(chunk)))
