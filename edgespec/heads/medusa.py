"""Medusa: a program for each depth reads the last kept state, whatever the parent is."""

from collections.abc import Mapping

import numpy as np

from edgespec.backends.base import Backend
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.heads.base import DraftHead
from edgespec.tree import Predictions, StateRows, Tree


class MedusaHead(DraftHead):
    def __init__(self, files: HeadBundle, target: Backend, programs: Mapping[str, Backend]) -> None:
        super().__init__(files, target, programs)
        self._programs, self.most_levels = list(programs.values()), len(programs)
        self._by_depth: list[Predictions] = []

    def _predict(self, tree: Tree, first: int) -> Predictions:
        if not first:
            self._by_depth = []
        depths, state = tree.depths()[first:], StateRows([self._queue[-1][0]])
        for program in self._programs[len(self._by_depth) : max(depths) + 1]:
            self._by_depth.append(program.verify(Tree.chain([0]), None, state))
        rows = [self._by_depth[depth] for depth in depths]
        return Predictions(
            np.concatenate([row.ids for row in rows]),
            np.concatenate([row.probabilities for row in rows]),
        )
