"""DFlash and DSpark: one pass over a block of masks gives the logits of every depth."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.bundle.ops.base import is_vector
from edgespec.bundle.tensors import Floats, Matrix, WeightFile
from edgespec.heads.base import DraftHead, best_guesses, stacked
from edgespec.tree import FIRST_GIVEN_ROW, Predictions, StateRows, Tree

_MASK_STATE = FIRST_GIVEN_ROW - 1
# A bias by the previous token is added only to so many of a slot's best logits.
_SHORTLIST = 64


class BlockHead(DraftHead):
    def __init__(self, files: HeadBundle, target: Backend, programs: Mapping[str, Backend]) -> None:
        super().__init__(files, target, programs)
        block, state = (
            files.manifest.design.block,
            np.zeros_like(target.read_states(_MASK_STATE, 1)),
        )
        assert block
        # The head's own width, which may not be the target's.
        hidden = min(block.mask_embedding.shape[0], state.shape[1])
        self._block, self._program = block, programs["block"]
        self.most_levels = block.rows - block.first_slot
        if not (is_vector(block.mask_embedding, hidden) and self._markov_fits(target.vocab_size)):
            raise files.damaged(MANIFEST_FILE, "its block does not fit")
        self._markov = [_Table(files.weights, matrix) for matrix in block.markov or ()]
        state[0, :hidden] = files.weights.read(block.mask_embedding)
        target.write_states(_MASK_STATE, state)
        self._shortlists: dict[int, tuple[NDArray[np.intp], Floats]] = {}

    def levels(self, history_length: int) -> int:
        room = self._context - self.length - self._block.first_slot
        return min(super().levels(history_length), max(room, 0))

    def _predict(self, tree: Tree, first: int) -> Predictions:
        if not first:
            self._run_block(tree.tokens[0])
        depths = tree.depths()[first:]
        if not (self._markov or self._block.softcap):
            return Predictions(self._slots.ids[depths], self._slots.probabilities[depths])
        return stacked(map(self._adjusted, depths, tree.tokens[first:]))

    def _run_block(self, root: int) -> None:
        self.catch_up()
        masks = min(self._block.rows, self._context - self.length) - 1
        chain, states = Tree.chain([root] + [0] * masks), StateRows([-1] + [_MASK_STATE] * masks)
        self._slots = self._program.verify(chain, None, states, self._block.first_slot)
        self._shortlists = {}

    def _adjusted(self, depth: int, previous: int) -> tuple[NDArray[np.intp], Floats]:
        if depth not in self._shortlists:
            logits = np.nan_to_num(self._program.logits(self._block.first_slot + depth))
            ids = np.argpartition(-logits, min(_SHORTLIST, len(logits)) - 1)[:_SHORTLIST]
            cap, best = self._block.softcap, logits[ids]
            self._shortlists[depth] = ids, cap * np.tanh(best / cap) if cap else best
        ids, logits = self._shortlists[depth]
        if self._markov:
            first, second = self._markov
            logits = logits + second.rows(ids) @ first.rows(np.array([previous]))[0]
        return best_guesses(ids, logits)

    def _markov_fits(self, vocab_size: int) -> bool:
        if self._block.markov is None:
            return True
        first, second = self._block.markov
        return (
            all(matrix.is_well_formed() and matrix.bits >= 8 for matrix in (first, second))
            and first.inputs == second.inputs
            and first.outputs >= vocab_size
            and second.outputs >= self._program.vocab_size
        )


class _Table:
    """A matrix in memory, as it was stored."""

    def __init__(self, weights: WeightFile, matrix: Matrix) -> None:
        self._matrix, self._values = matrix, weights.read(matrix.values)
        self._scales = weights.read(matrix.scales) if matrix.scales else None

    def rows(self, ids: NDArray[np.intp]) -> Floats:
        rows = self._values[ids].astype(np.float32)
        if self._scales is not None:
            rows *= self._scales[ids].repeat(self._matrix.group_size, axis=1)
        return rows[:, : self._matrix.inputs]
