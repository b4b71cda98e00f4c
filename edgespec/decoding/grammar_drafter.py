"""Drafting under a grammar."""

import heapq
import itertools
from collections.abc import Sequence

from edgespec.drafters.base import Drafter, check_draft
from edgespec.errors import SchemaError
from edgespec.grammar.constraint import Constraint
from edgespec.tree import Predictions, Tree


class GrammarDrafter(Drafter):
    """Wraps a drafter for one answer: adds the tokens that are forced, and drops forbidden ones.

    It tries rows on a copy of the grammar's state, so no draft can disturb the answer's own.
    """

    def __init__(self, inner: Drafter, constraint: Constraint) -> None:
        self.name, self.observes_prompt = inner.name, inner.observes_prompt
        self.enough_prompt_rows = inner.enough_prompt_rows
        self._inner, self._constraint = inner, constraint

    def begin(self, history: Sequence[int]) -> None:
        self._inner.sampling, self._inner.image_rows = self.sampling, self.image_rows
        self._inner.begin(history)
        self._root = history[-1]
        self._trial: Constraint | None = self._constraint.copy()
        #: Forced tokens that the inner drafter takes for history already.
        self._ahead = 0

    def extend(self, tokens: Sequence[int]) -> None:
        if unknown := tokens[self._ahead :]:
            self._inner.extend(unknown)
        self._root, self._ahead = tokens[-1], max(0, self._ahead - len(tokens))
        try:
            for token in tokens:
                if self._trial:
                    self._trial.add(token)
        except SchemaError:
            self._trial = None

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        if (root := self._ahead) < len(tree):
            below = Tree(tree.tokens[root:], [parent - root for parent in tree.parents[root:]])
            self._inner.observe(below, predictions.rows(root, len(tree)))

    def observe_prompt(self, start: int, tokens: Sequence[int], predictions: Predictions) -> None:
        self._inner.observe_prompt(start, tokens, predictions)

    def draft(self, budget: int) -> Tree:
        forced = self._constraint.forced
        if unknown := forced[self._ahead :]:
            self._inner.extend(unknown)
        self._ahead = count = len(forced)
        if count + 1 >= budget:
            return Tree.chain([self._root, *forced][:budget])
        self._inner.step_seconds = self.step_seconds
        guesses = self._inner.draft(budget - count)
        check_draft(guesses, [self._root, *forced][-1], budget - count, self._constraint.vocab_size)
        try:
            if self._trial:
                guesses = _conform(guesses, self._trial, forced, budget - count)
        except SchemaError:
            self._trial = None
        return Tree(
            [self._root, *forced, *guesses.tokens[1:]],
            [*range(-1, count), *(parent + count for parent in guesses.parents[1:])],
            guesses.chances and [1.0] * count + guesses.chances,
        )


def _conform(draft: Tree, grammar: Constraint, before: list[int], budget: int) -> Tree:
    """The likeliest rows that the grammar allows. A forced row is as likely as its parent."""
    weights = draft.chances or [1 / (1 + row) for row in range(len(draft))]
    tokens: list[int] = []
    parents: list[int] = []
    chances: list[float] = []
    order = itertools.count()
    # Minus the chance, a tie-break, the parent, the path, the draft's row, and what is forced next.
    offers: list[tuple[float, int, int, list[int], int | None, list[int]]] = [
        (-1.0, next(order), -1, before, 0, [])
    ]
    while offers and len(tokens) < budget:
        minus_chance, _, parent, path, source, rest = heapq.heappop(offers)
        forced = rest or ([] if parent < 0 else grammar.forced_after(path))
        if forced is None:
            continue
        row = len(tokens)
        tokens.append(path[-1] if row else draft.tokens[0])
        parents.append(parent)
        chances.append(-minus_chance)
        if forced:
            guess = None if source is None else draft.child(source, forced[0])
            offer = minus_chance, next(order), row, [*path, forced[0]], guess, forced[1:]
            heapq.heappush(offers, offer)
        elif source is not None and weights[source] > 0:
            for child in (r for r, p in enumerate(draft.parents) if p == source):
                chance = minus_chance * weights[child] / weights[source]
                longer = [*path, draft.tokens[child]]
                heapq.heappush(offers, (chance, next(order), row, longer, child, []))
    return Tree(tokens, parents, draft.chances and chances)
