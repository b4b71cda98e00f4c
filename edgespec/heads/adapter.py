"""Kangaroo and CATS: the target's first layers, an adapter, and the target's LM head."""

from collections.abc import Mapping, Sequence

from edgespec.backends.base import Backend
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.heads.base import DraftHead
from edgespec.tree import Predictions, Tree


class AdapterHead(DraftHead):
    most_levels = 8

    def __init__(self, files: HeadBundle, target: Backend, programs: Mapping[str, Backend]) -> None:
        super().__init__(files, target, programs)
        self._programs = programs

    def second_opinion(self, chain: Sequence[int]) -> Predictions:
        return self._in_target_ids(self._programs["verifier"].verify(Tree.chain(list(chain))))

    def _predict(self, tree: Tree, first: int) -> Predictions:
        self.catch_up()
        return self._programs["draft"].verify(tree, first_logit_row=first)
