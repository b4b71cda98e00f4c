from collections.abc import Sequence

from edgespec.drafters.base import Drafter
from edgespec.native import binding
from edgespec.tree import Predictions, Tree


class Racer(Drafter):
    """RACER with its authors' defaults. kernels/drafters/racer.cpp has the method.

    Its memory is fixed: 32 bytes per token of the vocabulary, and `max_nodes` trie nodes.
    """

    name = "racer"
    reads = ("vocab_size",)
    observes_prompt = True

    def __init__(self, vocab_size: int, ngram: int = 10, max_nodes: int = 10_000) -> None:
        self._native = binding.Racer(vocab_size, ngram, max_nodes)

    def begin(self, history: Sequence[int]) -> None:
        self._native.begin(history)

    def extend(self, tokens: Sequence[int]) -> None:
        self._native.extend(tokens)

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        self._native.observe(tree.tokens, predictions.ids)

    def observe_prompt(self, start: int, tokens: Sequence[int], predictions: Predictions) -> None:
        self._native.observe(tokens, predictions.ids)

    def draft(self, budget: int) -> Tree:
        return self._native.draft(budget)
