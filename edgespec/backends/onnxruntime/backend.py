from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import KV_BLOCK_TOKENS, Backend
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.cursor import Cursor
from edgespec.backends.onnxruntime.layout import PASS_ROWS
from edgespec.backends.onnxruntime.provider import Provider
from edgespec.backends.onnxruntime.sessions import Sessions
from edgespec.bundle.ops.forward import Ancestry
from edgespec.errors import BackendError
from edgespec.tree import MAX_TREE_ROWS, Predictions, StateRows, Tree


class OnnxRuntimeBackend(Backend):
    """Row i of a step takes the i-th slot after the cached tokens, until `keep` moves it."""

    name = "onnxruntime"
    prefill_rows = PASS_ROWS
    # The library chooses its order of summation by the shapes.
    exact = False

    def __init__(
        self,
        provider: Provider,
        files: BuildFiles,
        *,
        threads: int,
        context: int,
        experts: int,
        dense_experts: bool,
    ) -> None:
        # A tree takes a slot per row, so it may reach past the last position.
        slots = context + MAX_TREE_ROWS
        self._sessions: Sessions | None = Sessions(
            provider, files, threads, slots=slots + -slots % KV_BLOCK_TOKENS
        )
        self.isa, self.threads, self.context = provider.name, threads, context
        self.vocab_size = self._sessions.vocab_size
        self.on_gpu = provider.device == "cuda"
        self._cursor = Cursor(context, self.vocab_size)
        self._rows = 0
        self.experts, self._dense_experts = experts, np.array([dense_experts], np.float32)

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
        if len(path) and path[-1] != len(path) - 1:
            slots = past + np.arange(len(path), dtype=np.int64)
            sessions.move(past + np.array(path, np.int64), slots)

    def rewind(self, length: int) -> None:
        self._open_sessions()
        self._cursor.rewind(length)

    def kv_block_bytes(self) -> int:
        return self._open_sessions().kv_block_bytes

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        self._cursor.check_reaches(kv_block)
        self._open_sessions().save_kv_block(kv_block, to)

    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        self._open_sessions().restore_kv_block(self._cursor.restore(length), saved)

    def close(self) -> None:
        self._sessions = None

    def _run(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        states: StateRows,
    ) -> Predictions:
        sessions = self._open_sessions()
        self._cursor.begin(tokens, parents, first_logit_row)
        tree = Tree.chain(list(tokens)) if parents is None else Tree(list(tokens), list(parents))
        ancestry, self._rows = Ancestry.of(tree.parents), len(tree)

        ids, probabilities = [], []
        # The short pass goes first, so that the last one leaves the logits of the last 64 rows.
        for stop in reversed(range(len(tree), 0, -PASS_ROWS)):
            rows = range(max(0, stop - PASS_ROWS), stop)
            asked = range(max(first_logit_row, rows.start), stop)
            # Not every kernel takes an empty tensor, so the head gets at least one row.
            inputs = self._inputs(tree, ancestry, rows, asked or rows[-1:])
            predictions = sessions.run_pass(inputs)
            ids.append(predictions.ids[: len(asked)])
            probabilities.append(predictions.probabilities[: len(asked)])
        return Predictions(np.concatenate(ids), np.concatenate(probabilities))

    def _inputs(
        self, tree: Tree, ancestry: Ancestry, rows: range, asked: range
    ) -> dict[str, NDArray[np.generic]]:
        span = self._cursor.length + rows.stop
        visible = np.ones((len(rows), span), np.bool_)
        visible[:, self._cursor.length :] = ancestry.visible[rows.start : rows.stop, : rows.stop]
        return {
            "tokens": np.array(tree.tokens[rows.start : rows.stop], np.int64),
            "positions": ancestry.positions[rows.start : rows.stop]
            + np.float32(self._cursor.length),
            "slots": np.arange(span - len(rows), span, dtype=np.int64)[:, None],
            "span": np.array([span], np.int64),
            "visible": visible,
            "logit_rows": np.array(asked, np.int64) - rows.start,
            "dense_experts": self._dense_experts,
        }

    def _open_sessions(self) -> Sessions:
        if self._sessions is None:
            raise BackendError("This model is closed; load it again.")
        return self._sessions
