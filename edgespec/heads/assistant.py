"""Gemma 4's assistant has no cache: each row reads the target's, and its parent's state."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.bundle.tensors import Floats
from edgespec.heads.base import OWN_ROWS, DraftHead, best_guesses, stacked
from edgespec.tree import Predictions, StateRows, Tree


class AssistantHead(DraftHead):
    most_levels = 8

    def __init__(self, files: HeadBundle, target: Backend, programs: Mapping[str, Backend]) -> None:
        super().__init__(files, target, programs)
        design = files.manifest.design
        self._program, self._clusters = programs["layers"], design.clusters
        if self._clusters:
            start, tokens = 2 * files.manifest.target.hidden_size, self._clusters.tokens
            self._columns = slice(start, start + self._clusters.count)
            self._tokens = files.weights.read(tokens).reshape(self._clusters.count, -1)
            if self._tokens.min() < 0:
                raise files.damaged(MANIFEST_FILE, "its clusters do not fit")

    def _predict(self, tree: Tree, first: int) -> Predictions:
        """Rows do not see each other, so only the new ones run."""
        parents = tree.parents[first:]
        sources = [OWN_ROWS + parent for parent in parents] if first else [self._queue[-1][0]]
        rows = Tree(tree.tokens[first:], [-1] + [0] * (len(parents) - 1))
        predictions = self._program.verify(rows, None, StateRows(sources, OWN_ROWS + first))
        if not self._clusters:
            return predictions
        scores = self._program.read_states(OWN_ROWS + first, len(rows))[:, self._columns]
        best = np.argpartition(-scores, self._clusters.chosen - 1)[:, : self._clusters.chosen]
        return stacked(map(self._within, range(len(rows)), best))

    def _within(self, row: int, clusters: NDArray[np.intp]) -> tuple[NDArray[np.intp], Floats]:
        """It was trained to rank only the tokens of its best clusters."""
        ids, logits = self._tokens[clusters].ravel(), np.nan_to_num(self._program.logits(row))
        # Ids that only pad the vocabulary have no logit.
        return best_guesses(
            ids, np.where(ids < len(logits), logits.take(ids, mode="clip"), -np.inf)
        )
