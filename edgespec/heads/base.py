"""What all draft heads do: follow the target's cache, and guess below its newest token."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.bundle.tensors import Floats
from edgespec.drafters.guesser import Guesser
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, TOP_K, Predictions, StateRows, Tree

#: The hidden states before this row are the target's, and the others the head's.
OWN_ROWS = MAX_CHUNK_ROWS + MAX_TREE_ROWS


class DraftHead(Guesser):
    """The states of the target's kept rows wait in a queue, so a head that rests costs little."""

    #: The most tokens in a row that it guesses.
    most_levels: int

    def __init__(self, files: HeadBundle, target: Backend, programs: Mapping[str, Backend]) -> None:
        design = files.manifest.design
        self.method, self._context = design.method, target.context
        #: The programs with a cache of their own. It has a row for each of the target's.
        self.caches = [
            programs[name]
            for name, program in design.programs.items()
            if program.cache_of is None and any(op.cache_name for op in program.operators)
        ]
        logits = {program.vocab_size for program in programs.values()} - {0}
        ids = np.arange(max(logits, default=0), dtype=np.int32)
        self._ids = files.weights.read(design.vocabulary) if design.vocabulary else ids
        is_whole = self._ids.dtype == np.int32 and {(count,) for count in logits} == {
            self._ids.shape
        }
        if not (
            is_whole
            and len(ids) >= TOP_K
            and 0 <= self._ids.min() <= self._ids.max() < target.vocab_size
        ):
            raise files.damaged(MANIFEST_FILE, "its vocabulary does not fit")
        self._tree = Tree([], [])
        self.restart(0)

    @property
    def length(self) -> int:
        """The target's rows that it knows of."""
        return self._cached + len(self._queue)

    def restart(self, length: int) -> None:
        """Its caches hold at least so many rows, and the target's goes on from there."""
        #: For each waiting row, its hidden state and the token after it.
        self._queue: list[tuple[int, int]] = []
        self._cached, self._free_row = length, 0

    def place(self, rows: int) -> StateRows:
        """Where the target's next step must leave its hidden states."""
        if self._free_row + rows > OWN_ROWS:
            self.catch_up()
            self._free_row = 0
        return StateRows(destination=self._free_row)

    def commit(self, path: Sequence[int], following: Sequence[int]) -> None:
        """The target has kept these rows of that step. An answer's last has no following token."""
        tokens = [*following, 0]
        self._queue += [(self._free_row + row, t) for row, t in zip(path, tokens, strict=False)]
        self._free_row += path[-1] + 1

    def catch_up(self, leaving: int = 0) -> None:
        """Moves the queue into the caches, but for its last rows."""
        while count := min(max(len(self._queue) - leaving, 0), MAX_CHUNK_ROWS):
            sources, tokens = zip(*self._queue[:count], strict=True)
            for program in self.caches:
                # An interrupt may have left it with more.
                program.rewind(self._cached)
                program.prefill(tokens, count, states=StateRows(sources))
                program.keep(range(count))
            self._dequeue(count)

    def levels(self, history_length: int) -> int:
        # After a restart it has no state to guess from.
        is_current = self.length + 1 == history_length and self._free_row > 0
        return min(self.most_levels, self._context - self.length) if is_current else 0

    def guess(self, parents: Sequence[int], tokens: Sequence[int]) -> Predictions:
        if parents[0] < 0:
            self._tree = Tree([], [])
        first = len(self._tree)
        self._tree.tokens.extend(tokens)
        self._tree.parents.extend(parents)
        return self._in_target_ids(self._predict(self._tree, first))

    @abstractmethod
    def _predict(self, tree: Tree, first: int) -> Predictions:
        """In its own ids, for the rows from `first` on. The earlier ones were its last call's."""

    def _dequeue(self, count: int) -> None:
        self._queue, self._cached = self._queue[count:], self._cached + count

    def _in_target_ids(self, predictions: Predictions) -> Predictions:
        """A row that is not finite has no usable guess."""
        probabilities = np.fmax(predictions.probabilities, np.float32(0))
        return Predictions(self._ids.take(predictions.ids, mode="clip"), probabilities)


def best_guesses(ids: NDArray[np.intp], logits: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Among these ids, with their probabilities."""
    order, shares = np.argsort(-logits)[:TOP_K], np.exp(logits - logits.max())
    return ids[order], shares[order] / shares.sum()


def stacked(rows: Iterable[tuple[NDArray[np.intp], Floats]]) -> Predictions:
    ids, probabilities = zip(*rows, strict=True)
    return Predictions(np.array(ids, np.int32), np.array(probabilities, np.float32))
