"""EAGLE, EAGLE-3 and MTP: a row pairs a token with the state before it, the target's or its own."""

from collections.abc import Mapping

from edgespec.backends.base import Backend
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.heads.base import OWN_ROWS, DraftHead
from edgespec.tree import Predictions, StateRows, Tree

# So many waiting rows share the root's pass.
_MOST_WAITING = 16


class EagleHead(DraftHead):
    most_levels = 8

    def __init__(self, files: HeadBundle, target: Backend, programs: Mapping[str, Backend]) -> None:
        super().__init__(files, target, programs)
        self._layer = programs["layer"]
        #: The hidden state that the root's row writes. The tree's other rows follow it.
        self._root_state = OWN_ROWS

    def _predict(self, tree: Tree, first: int) -> Predictions:
        """The root's row stays in the queue, since every later pass has it for its root."""
        if first:
            sources = [self._queue[-1][0], *(self._root_state + row for row in tree.parents[1:])]
            return self._layer.verify(tree, None, StateRows(sources, self._root_state), first)
        self.catch_up(leaving=_MOST_WAITING)
        waiting, tokens = zip(*self._queue, strict=True)
        root = len(tokens) - 1
        self._layer.rewind(self._cached)
        predictions = self._layer.prefill(tokens, root, None, StateRows(waiting, OWN_ROWS))
        self._layer.keep(range(root))
        self._dequeue(root)
        self._root_state = OWN_ROWS + root
        return predictions
