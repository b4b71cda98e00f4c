"""Painless Inference Acceleration (Zhao et al., 2023)."""

from collections.abc import Iterator, Sequence

from edgespec.drafters.base import HistoryDrafter
from edgespec.drafters.growing import GrowingTree
from edgespec.tree import Tree

_BRANCH, _DEPTH = 13, 12
_ENOUGH_ROWS = 12
_OUTPUT_WEIGHT = 1e-4
_PRUNE_AFTER_TRIES, _MOST_NODES_OF_TRIE = 1024, 512
# The authors bound each trie, but not their number.
_MOST_NODES = 100_000


class _Node:
    __slots__ = ("children", "count")

    def __init__(self) -> None:
        self.count = 0
        self.children: dict[int, _Node] = {}

    def at(self, *tokens: int) -> "_Node":
        return self.children.get(tokens[0], _NOWHERE).at(*tokens[1:]) if tokens else self

    def insert(self, tokens: Sequence[int]) -> int:
        """Returns the number of new nodes."""
        node, added = self, 0
        for token in tokens:
            if token not in node.children:
                node.children[token] = _Node()
                added += 1
            node = node.children[token]
            node.count += 1
        return added

    def size(self) -> int:
        return sum(1 + child.size() for child in self.children.values())

    def prune(self) -> None:
        self.children = {token: child for token, child in self.children.items() if child.count > 1}
        for child in self.children.values():
            child.count //= 2
            child.prune()


_NOWHERE = _Node()
_Pair = tuple[_Node, _Node]


class Pia(HistoryDrafter):
    """Tries of this prompt and of all answers, in which the prompt counts far more."""

    name = "pia"
    learns = True

    def __init__(self) -> None:
        self.history, self._indexed = [], 0
        self._prompt, self._outputs = _Node(), _Node()
        self._output_nodes = 0
        self._changed: set[int] = set()

    def begin(self, history: Sequence[int]) -> None:
        self._index_output(len(self.history) - 1)
        self._prune()
        super().begin(history)
        self._prompt, self._indexed = _Node(), len(history)
        for start in range(len(history) - 1):
            self._prompt.insert(history[start : start + 1 + _BRANCH])

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        self._index_output(len(self.history) - _BRANCH)

    def draft(self, budget: int) -> Tree:
        tree = self._subtree(self.history[-2:], budget)
        if len(tree) < min(budget, _ENOUGH_ROWS):
            tree = max(tree, self._subtree(self.history[-1:], budget), key=len)
        return tree

    def _subtree(self, key: list[int], budget: int) -> Tree:
        def by_score(pair: _Pair) -> Iterator[tuple[float, int, _Pair]]:
            for token in pair[0].children | pair[1].children:
                prompt, output = (node.children.get(token, _NOWHERE) for node in pair)
                score = (1 - _OUTPUT_WEIGHT) * prompt.count + _OUTPUT_WEIGHT * output.count
                yield score, token, (prompt, output)

        # Half of the rows go to the answers, if they have that many.
        growing, outputs = GrowingTree(self.history[-1], (budget + 1) // 2), self._outputs.at(*key)
        growing.add_best_first((_NOWHERE, outputs), by_score, _DEPTH)
        growing.budget = budget
        growing.add_best_first((self._prompt.at(*key), outputs), by_score, _DEPTH)
        return growing.tree

    def _index_output(self, stop: int) -> None:
        for start in range(self._indexed, stop):
            self._output_nodes += self._outputs.insert(self.history[start : start + 1 + _BRANCH])
            self._changed.add(self.history[start])
        self._indexed = max(self._indexed, stop)

    def _prune(self) -> None:
        if len(self._changed) >= _PRUNE_AFTER_TRIES:
            for trie in map(self._outputs.at, self._changed):
                if (size := trie.size()) > _MOST_NODES_OF_TRIE:
                    trie.prune()
                    self._output_nodes -= size - trie.size()
            self._changed.clear()
        while self._output_nodes > _MOST_NODES:
            self._outputs.prune()
            self._output_nodes = self._outputs.size()
