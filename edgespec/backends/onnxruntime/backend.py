from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend, cache_slots
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Sharing
from edgespec.backends.cursor import (
    Cursor,
    LoanError,
    check_new_states,
    check_state_columns,
    check_state_rows,
)
from edgespec.backends.onnxruntime.description import Description
from edgespec.backends.onnxruntime.layout import PASS_ROWS
from edgespec.backends.onnxruntime.provider import Provider
from edgespec.backends.onnxruntime.sessions import Sessions
from edgespec.bundle.graph import Taps
from edgespec.bundle.ops.forward import Ancestry
from edgespec.bundle.ops.tree_convolution import MAX_TAPS
from edgespec.errors import BackendError
from edgespec.sampling import Rule
from edgespec.tree import MAX_TREE_ROWS, STATE_ROWS, Predictions, StateRows, Tree


class OnnxRuntimeBackend(Backend):
    """Row i of a step takes the i-th slot after the cached tokens, until `keep` moves it."""

    name = "onnxruntime"
    # The library chooses its order of summation by the shapes.
    exact = False

    def __init__(
        self,
        provider: Provider,
        files: BuildFiles,
        *,
        threads: int,
        context: int,
        description: Description,
        dense_experts: bool,
        taps: Taps,
        sharing: Sharing | None,
    ) -> None:
        """With `sharing`, the `taps` are the target's."""
        loans = [(_as_own(each), count) for each, count in sharing.caches] if sharing else []
        if loans and description.is_recurrent:
            raise LoanError("a recurrent state cannot be lent")
        self._ports = description.ports if sharing else description.ports.with_taps(taps)
        self._states: NDArray[np.float32] = (
            _as_own(sharing.target)._states
            if sharing
            else np.zeros((STATE_ROWS, max(taps.width, description.ports.state_width)), np.float32)
        )
        check_state_columns(self._ports.state_width, self._states.shape[1])
        self._cursor: Cursor = Cursor(
            context,
            description.embedded_ids,
            has_head=description.has_head,
            is_bidirectional=description.is_bidirectional,
            lenders=[lender._cursor for lender, _ in loans],
            is_recurrent=description.is_recurrent,
        )
        self._sessions: Sessions | None = Sessions(
            provider,
            files,
            threads,
            cache_slots(context),
            [port.name for port in self._ports.taps],
            [(lender._open_sessions(), count) for lender, count in loans],
        )
        self.isa, self.threads, self.context = provider.name, threads, context
        self.vocab_size = self._sessions.vocab_size
        self.on_gpu = provider.device == "cuda"
        self.prefill_rows = MAX_TREE_ROWS if description.is_bidirectional else PASS_ROWS
        self._rows, self._is_recurrent = 0, description.is_recurrent
        self.experts = description.experts
        self._dense_experts = np.array([dense_experts], np.float32)

    @property
    def hardware(self) -> str:
        return self.isa if self.on_gpu else super().hardware

    def logits(self, row: int) -> NDArray[np.float32]:
        sessions = self._open_sessions()
        self._cursor.check_has_logits(row)
        return np.array(sessions.logits()[row - self._rows])

    def experts_read(self) -> int:
        return self._open_sessions().experts_read

    def keep(self, path: Sequence[int]) -> None:
        sessions, past = self._open_sessions(), self._cursor.length
        self._cursor.keep(path)
        sessions.advance(path)
        if len(path) and path[-1] != len(path) - 1:
            slots = past + np.arange(len(path), dtype=np.int64)
            sessions.move(past + np.array(path, np.int64), slots)

    def rewind(self, length: int) -> int:
        sessions, reached = self._open_sessions(), self._cursor.rewind(length)
        if not reached:
            sessions.clear_recurrent_states()
        return reached

    def snapshot_bytes(self) -> int:
        return self._open_sessions().snapshot_bytes

    def save_snapshot(self, to: NDArray[np.uint8]) -> None:
        self._cursor.save_snapshot()
        self._open_sessions().save_snapshot(to)

    def restore_snapshot(self, length: int, saved: NDArray[np.uint8]) -> None:
        self._cursor.restore_snapshot(length)
        self._open_sessions().restore_snapshot(saved)

    def kv_block_bytes(self) -> int:
        return self._open_sessions().kv_block_bytes

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        self._cursor.check_reaches(kv_block)
        self._open_sessions().save_kv_block(kv_block, to)

    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        self._open_sessions().restore_kv_block(self._cursor.restore(length), saved)

    def read_states(self, start: int, count: int) -> NDArray[np.float32]:
        self._open_sessions()
        check_state_rows(start, count)
        return self._states[start : start + count].copy()

    def write_states(self, start: int, rows: NDArray[np.float32]) -> None:
        self._open_sessions()
        check_new_states(start, rows, self._states.shape[1])
        self._states[start : start + len(rows)] = rows

    def close(self) -> None:
        self._sessions = None

    def _run(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        states: StateRows,
        rule: Rule | None,
    ) -> Predictions:
        sessions = self._open_sessions()
        self._cursor.begin(tokens, parents, first_logit_row, states)
        tree = Tree.chain(list(tokens)) if parents is None else Tree(list(tokens), list(parents))
        ancestry, self._rows = Ancestry.of(tree.parents), len(tree)
        given = self._ports.read(self._states, states, len(tree))

        ids, probabilities = [], []
        # A later pass would need the state after an earlier one, which may not be kept. And an
        # image's rows need the later ones' keys.
        most = len(tree) if self._is_recurrent or states.is_image else PASS_ROWS
        # The short pass goes first, so that the last one leaves the logits of the last 64 rows.
        for stop in reversed(range(len(tree), 0, -most)):
            rows = range(max(0, stop - most), stop)
            asked = range(max(first_logit_row, rows.start), stop)
            # Not every kernel takes an empty tensor, so the head gets at least one row.
            inputs = self._inputs(tree, ancestry, rows, asked or rows[-1:])
            inputs |= {name: whole[rows.start : stop] for name, whole in given.items()}
            inputs["visible_in_images"] = np.logical_or(inputs["visible"], states.is_image)
            inputs |= _descent(tree, ancestry) if self._is_recurrent else {}
            predictions, tapped = sessions.run_pass(inputs)
            if states.destination is not None:
                self._ports.write(self._states, states.destination + rows.start, tapped)
            ids.append(predictions.ids[: len(asked)])
            probabilities.append(predictions.probabilities[: len(asked)])
        return Predictions(np.concatenate(ids), np.concatenate(probabilities))

    def _inputs(
        self, tree: Tree, ancestry: Ancestry, rows: range, asked: range
    ) -> dict[str, NDArray[np.generic]]:
        span = self._cursor.length + rows.stop
        visible = np.ones((len(rows), span), np.bool_)
        visible[:, self._cursor.length :] = ancestry.visible[rows.start : rows.stop, : rows.stop]
        positions = ancestry.positions[: rows.stop] + np.float32(self._cursor.length)
        cached = np.arange(self._cursor.length, dtype=np.float32)
        return {
            "tokens": np.array(tree.tokens[rows.start : rows.stop], np.int64),
            "positions": positions[rows.start :],
            "slot_positions": np.concatenate([cached, positions]),
            "least_position": positions[rows.start, None].astype(np.int64),
            "slots": np.arange(span - len(rows), span, dtype=np.int64)[:, None],
            "span": np.array([span], np.int64),
            "past_length": np.array([self._cursor.length], np.int64),
            "visible": visible,
            "logit_rows": np.array(asked, np.int64) - rows.start,
            "dense_experts": self._dense_experts,
        }

    def _open_sessions(self) -> Sessions:
        if self._sessions is None:
            raise BackendError("This model is closed; load it again.")
        return self._sessions


def _descent(tree: Tree, ancestry: Ancestry) -> dict[str, NDArray[np.generic]]:
    """The inputs of recurrent operators."""
    rows, parents = np.arange(len(tree), dtype=np.int64), np.array(tree.parents, np.int64)
    ancestors = [rows]
    while len(ancestors) < MAX_TAPS:
        row = ancestors[-1]
        ancestors.append(np.where(row < 0, row - 1, parents[np.maximum(row, 0)]))
    highest_bits = np.frexp(rows[:, None] ^ rows)[1].astype(np.int64) - 1
    return {
        "ancestors": np.stack(ancestors[::-1]),
        "lineage": ancestry.visible.astype(np.float32),
        "levels": np.where(rows[:, None] >= rows, highest_bits, -2),
        "level_count": np.array([(len(tree) - 1).bit_length()], np.int64),
    }


def _as_own(backend: Backend) -> OnnxRuntimeBackend:
    """Programs that share anything have one builder."""
    return cast(OnnxRuntimeBackend, backend)
