"""What drafters ask of a trained head, and a base for those that use nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from edgespec.drafters.base import HistoryDrafter
from edgespec.drafters.growing import fixed_nodes
from edgespec.native import binding
from edgespec.tree import Predictions, Tree

#: A token, and the logarithm of its chance of coming next.
Guess = tuple[int, float]

_LEAST_PROBABILITY = 1e-12


class Guesser(ABC):
    method: str

    @abstractmethod
    def levels(self, history_length: int) -> int:
        """How many tokens deep it can guess now. 0 after tokens that the target has not run."""

    @abstractmethod
    def guess(self, parents: Sequence[int], tokens: Sequence[int]) -> Predictions:
        """What follows each of these rows, which are added to its tree of at most 64.

        The root comes alone, with parent -1, and starts a new tree. Other parents are rows of
        earlier calls.
        """

    def second_opinion(self, chain: Sequence[int]) -> Predictions:
        """Of a deeper network, if it has one, for a chain that starts with the root."""
        raise NotImplementedError


class HeadDrafter(HistoryDrafter):
    reads: tuple[str, ...] = ("draft_head",)
    needs = ("draft_head",)

    def __init__(self, draft_head: Guesser) -> None:
        self._head = draft_head

    def draft(self, budget: int) -> Tree:
        levels = min(self._head.levels(len(self.history) + self.image_rows), budget - 1)
        return self._grow(budget, levels) if levels else Tree(self.history[-1:], [-1], [1.0])

    @abstractmethod
    def _grow(self, budget: int, levels: int) -> Tree: ...

    def _guess(
        self, parents: Sequence[int], tokens: Sequence[int], depths: Sequence[int]
    ) -> list[list[Guess]]:
        return self._ranked(self._head.guess(parents, tokens), depths)

    def _ranked(self, predictions: Predictions, depths: Sequence[int]) -> list[list[Guess]]:
        """Best first. When sampling, that is with the noise that the target will use."""
        ids, sampling = predictions.ids, self.sampling
        scores = np.log(np.maximum(predictions.probabilities, _LEAST_PROBABILITY), dtype=np.float64)
        if sampling.temperature:
            listed = np.logaddexp.reduce(scores, axis=1, keepdims=True)
            positions = [len(self.history) + self.image_rows + depth for depth in depths]
            noise = [binding.noise(sampling.seed, *row) for row in zip(positions, ids, strict=True)]
            scores = scores / max(sampling.temperature, 1e-3) + np.array(noise)
            scores += listed - np.logaddexp.reduce(scores, axis=1, keepdims=True)
            order = np.argsort(-scores, axis=1)
            ids, scores = np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
        rows = zip(ids.tolist(), np.minimum(scores, 0).tolist(), strict=True)
        return [list(zip(*row, strict=True)) for row in rows]


class FixedTreeDrafter(HeadDrafter):
    """One pass of the head for each depth."""

    shape: str

    def _grow(self, budget: int, levels: int) -> Tree:
        nodes, tree = fixed_nodes(self.shape, budget), Tree(self.history[-1:], [-1])
        inner = {parent for _, parent, _ in nodes}
        #: For each node, its row in the tree and in the head's.
        rows, expanded = {0: 0}, {-1: -1}
        frontier = [(0, -1)]
        for depth in range(levels):
            parents = [expanded[parent] for _, parent in frontier]
            tokens = [tree.tokens[rows[node]] for node, _ in frontier]
            found = self._guess(parents, tokens, [depth] * len(tokens))
            guesses = {node: each for (node, _), each in zip(frontier, found, strict=True)}
            expanded |= {node: len(expanded) - 1 + i for i, node in enumerate(guesses)}
            frontier = []
            for node, parent, rank in (each for each in nodes if each[1] in guesses):
                rows[node] = len(tree)
                tree.tokens.append(guesses[parent][rank][0])
                tree.parents.append(rows[parent])
                frontier += [(node, parent)] * (node in inner)
            if not frontier:
                break
        return tree
