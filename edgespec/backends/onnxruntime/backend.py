import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend, Sampling
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.onnxruntime.layout import PASS_ROWS
from edgespec.backends.onnxruntime.provider import Provider
from edgespec.backends.onnxruntime.sessions import Sessions
from edgespec.bundle.reference import Ancestry
from edgespec.errors import BackendError
from edgespec.native import binding
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, Predictions, Tree


class OnnxRuntimeBackend(Backend):
    """Row i of a step takes the i-th slot after the cached tokens, until `keep` moves it."""

    name = "onnxruntime"
    prefill_rows = PASS_ROWS
    # The library chooses its order of summation by the shapes.
    exact = False

    def __init__(
        self, provider: Provider, files: BuildFiles, *, threads: int, context: int
    ) -> None:
        # A tree takes a slot per row, so it may reach past the last position.
        self._sessions: Sessions | None = Sessions(
            provider, files, threads, slots=context + MAX_TREE_ROWS
        )
        self.isa, self.threads, self.context = provider.name, threads, context
        self.vocab_size = self._sessions.vocab_size
        self._on_gpu = provider.device == "cuda"
        self._length = 0
        #: Of the last step's rows, for as long as they can be kept.
        self._parents: list[int] = []
        self._first_logit_row = 0
        self._predictions: Predictions

    @property
    def hardware(self) -> str:
        return self.isa if self._on_gpu else super().hardware

    def prefill(self, tokens: Sequence[int], first_logit_row: int) -> Predictions:
        return self._step(Tree.chain(list(tokens)), MAX_CHUNK_ROWS, first_logit_row)

    def verify(self, tree: Tree) -> Predictions:
        return self._step(tree, MAX_TREE_ROWS, 0)

    def choose(
        self, row: int, sampling: Sampling, position: int, penalised: NDArray[np.int32]
    ) -> int:
        self._open_sessions()
        index = row - self._first_logit_row
        # Only now, because a draft that is never accepted must not stop the answer.
        if math.isnan(self._predictions.probabilities[index, 0]):
            raise BackendError(
                "The model computed a logit that is NaN or infinite, so no token was chosen; "
                "check the checkpoint's weights and export it again."
            )
        if sampling.temperature == 0 and penalised.size == 0:
            return int(self._predictions.ids[index, 0])
        record = binding.SamplingRecord(**vars(sampling))
        return binding.sample(self.logits(row), record, position, penalised)

    def logits(self, row: int) -> NDArray[np.float32]:
        sessions, rows = self._open_sessions(), len(self._parents)
        if not max(self._first_logit_row, rows - MAX_TREE_ROWS) <= row < rows:
            raise ValueError("the last step has no logits for that row")
        return np.array(sessions.logits()[row - rows])

    def keep(self, path: Sequence[int]) -> None:
        sessions = self._open_sessions()
        for parent, row in zip([-1, *path], path, strict=False):
            if not 0 <= row < len(self._parents) or self._parents[row] != parent:
                raise ValueError("the path is not one of the last step")
        self._parents = []
        if len(path) and path[-1] != len(path) - 1:
            slots = self._length + np.arange(len(path), dtype=np.int64)
            sessions.move(self._length + np.array(path, np.int64), slots)
        self._length += len(path)

    def rewind(self, length: int) -> None:
        self._open_sessions()
        if not 0 <= length <= self._length:
            raise ValueError("the cache cannot be rewound to a greater length")
        self._length, self._parents = length, []

    def close(self) -> None:
        self._sessions = None

    def _step(self, tree: Tree, most_rows: int, first_logit_row: int) -> Predictions:
        sessions, self._parents = self._open_sessions(), []
        self._check(tree, most_rows, first_logit_row)
        ancestry = Ancestry.of(tree.parents)
        if self._length + int(ancestry.positions.max()) >= self.context:
            raise ValueError("a row lies beyond the context")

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
        self._predictions = Predictions(np.concatenate(ids), np.concatenate(probabilities))
        self._parents, self._first_logit_row = list(tree.parents), first_logit_row
        return self._predictions

    def _inputs(
        self, tree: Tree, ancestry: Ancestry, rows: range, asked: range
    ) -> dict[str, NDArray[np.generic]]:
        span = self._length + rows.stop
        visible = np.ones((len(rows), span), np.bool_)
        visible[:, self._length :] = ancestry.visible[rows.start : rows.stop, : rows.stop]
        return {
            "tokens": np.array(tree.tokens[rows.start : rows.stop], np.int64),
            "positions": ancestry.positions[rows.start : rows.stop] + np.float32(self._length),
            "slots": np.arange(span - len(rows), span, dtype=np.int64)[:, None],
            "span": np.array([span], np.int64),
            "visible": visible,
            "logit_rows": np.array(asked, np.int64) - rows.start,
        }

    def _check(self, tree: Tree, most_rows: int, first_logit_row: int) -> None:
        if len(tree.parents) != len(tree):
            raise ValueError("every row needs one parent")
        if not 1 <= len(tree) <= most_rows:
            raise ValueError("a step takes a tree of 1 to 64 rows or a chain of 1 to 512")
        if not 0 <= first_logit_row <= len(tree):
            raise ValueError("logits are asked of a missing row")
        if not all(0 <= token < self.vocab_size for token in tree.tokens):
            raise ValueError("a token id is outside the vocabulary")
        root, *others = tree.parents
        if root != -1 or not all(0 <= parent < row for row, parent in enumerate(others, 1)):
            raise ValueError("a tree has one root, and parents come before their children")

    def _open_sessions(self) -> Sessions:
        if self._sessions is None:
            raise BackendError("This model is closed; load it again.")
        return self._sessions
