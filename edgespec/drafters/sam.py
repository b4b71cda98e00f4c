"""SAM-Decoding (Hu et al., 2024). A datastore's suffix array serves as its static automaton."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from edgespec.drafters.base import HistoryDrafter
from edgespec.drafters.datastore import Datastore, Range
from edgespec.drafters.eagle import Eagle2
from edgespec.drafters.growing import GrowingTree
from edgespec.drafters.guesser import Guesser
from edgespec.drafters.suffix_automaton import SuffixAutomaton
from edgespec.drafters.token_recycling import TokenRecycling
from edgespec.tree import Predictions, Tree

_MOST_ROWS = 40
_ROWS_PER_MATCHED = 4
_BREADTH = 8
_THRESHOLD = _STATIC_BIAS = 5
_RECYCLING_SHAPE = (
    "7 | 6 5 3 2 2 1 1 | 3 2 2 1 1 0 3 2 1 1 0 1 1 0 1 0 1 0 1 0 | "
    "2 1 0 1 0 0 0 0 0 2 0 0 1 0 0 0 1 0 0 0 0 | 2 0 1 0 1 0 0 0"
)


class Sam(HistoryDrafter):
    """Drafts more, the longer the match."""

    name = "sam"
    reads: tuple[str, ...] = ("datastore",)

    def __init__(self, datastore: Datastore | None = None) -> None:
        self._datastore = datastore

    def begin(self, history: Sequence[int]) -> None:
        self.history, self._automaton = [], SuffixAutomaton()
        self.extend(history)

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        for token in tokens:
            self._automaton.append(token)

    def draft(self, budget: int) -> Tree:
        own, static = self._automaton, self._static_match()
        rows = min(budget, _MOST_ROWS, 1 + _ROWS_PER_MATCHED * max(own.matched, static.length))
        if self._datastore is None or own.matched >= static.length:
            return self._chain(own.state, rows)
        datastore = self._datastore

        def children(found: Range) -> Iterator[tuple[float, int, Range]]:
            # The product of the shares along a path is its count over the root's.
            return ((r.count, token, r) for token, r in datastore.continuations(found, _BREADTH))

        growing = GrowingTree(self.history[-1], rows)
        growing.add_best_first(static, children, rows, most_per_depth=_BREADTH)
        return growing.tree

    def _static_match(self) -> Range:
        if self._datastore is None:
            return Range(0, 0, 0)
        return self._datastore.longest_suffix(self.history, 2 * _MOST_ROWS)

    def _chain(self, state: int, rows: int) -> Tree:
        start = self._automaton.first_ends[state]
        return Tree.chain([self.history[-1], *self.history[start : start + rows - 1]])


class _SamWithAuxiliary(Sam):
    """A long chain after a long match, and otherwise another drafter's tree."""

    @abstractmethod
    def _auxiliary_draft(self, budget: int) -> Tree: ...

    def draft(self, budget: int) -> Tree:
        own, static, rows = self._automaton, self._static_match(), min(budget, _MOST_ROWS)
        if max(own.matched, static.length - _STATIC_BIAS) < _THRESHOLD:
            return self._auxiliary_draft(budget)
        if self._datastore is not None and own.matched < static.length - _STATIC_BIAS:
            return Tree.chain([self.history[-1], *self._datastore.after_first(static, rows - 1)])
        state = own.state
        while len(self.history) - own.first_ends[state] < rows and own.links[state] > 0:
            state = own.links[state]
        return self._chain(state, rows)


class SamRecycling(_SamWithAuxiliary):
    """SAM[T]."""

    name = "sam-recycling"
    learns = True
    reads = ("vocab_size", "datastore")
    observes_prompt = True

    def __init__(self, vocab_size: int, datastore: Datastore | None = None) -> None:
        super().__init__(datastore)
        self._recycling = TokenRecycling(vocab_size, _RECYCLING_SHAPE)

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        self._recycling.record(tree.tokens, predictions)

    def observe_prompt(self, start: int, tokens: Sequence[int], predictions: Predictions) -> None:
        self._recycling.record(tokens, predictions)

    def _auxiliary_draft(self, budget: int) -> Tree:
        self._recycling.begin(self.history[-1:])
        return self._recycling.draft(budget)


class SamEagle(_SamWithAuxiliary):
    """SAM[E2]. The head catches up on the automaton's steps when it next drafts."""

    name = "sam-eagle"
    reads = ("draft_head", "datastore")
    needs = ("draft_head",)
    head_methods = ("eagle", "eagle3")

    def __init__(self, draft_head: Guesser, datastore: Datastore | None = None) -> None:
        super().__init__(datastore)
        self._eagle = Eagle2(draft_head)

    def _auxiliary_draft(self, budget: int) -> Tree:
        self._eagle.history, self._eagle.sampling = self.history, self.sampling
        return self._eagle.draft(budget)
