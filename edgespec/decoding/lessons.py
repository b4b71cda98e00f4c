"""What drafters learn from their callers' answers, in a form that can outlast the process."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np

from edgespec.drafters.base import Drafter
from edgespec.drafters.transcript import Transcript
from edgespec.tree import Predictions, Tree

#: Of each caller. A token takes 68 bytes, and is taught again at every start.
MOST_KEPT_TOKENS = 16_384


class Lessons:
    """The latest transcripts of the latest callers. Any thread may use it."""

    def __init__(self, most_callers: int, saved: Mapping[str, Sequence[Transcript]]) -> None:
        self._most_callers, self._lock = most_callers, threading.Lock()
        self._by_age: OrderedDict[str, list[Transcript]] = OrderedDict()
        #: Of `add`, so far.
        self.changes = 0
        for caller, transcripts in saved.items():
            for transcript in transcripts:
                self.add(caller, transcript)

    def add(self, caller: str, transcript: Transcript) -> None:
        with self._lock:
            own = [*self._by_age.pop(caller, []), transcript]
            excess = sum(len(each.tokens) for each in own) - MOST_KEPT_TOKENS
            while excess > 0 and len(own) > 1:
                excess -= len(own.pop(0).tokens)
            self._by_age[caller] = own
            if len(self._by_age) > self._most_callers:
                self._by_age.popitem(last=False)
            self.changes += 1

    def by_caller(self) -> dict[str, list[Transcript]]:
        """Oldest first."""
        with self._lock:
            return dict(self._by_age)


class RecordingDrafter(Drafter):
    """Wraps a drafter for one answer, and keeps the predictions along the history."""

    def __init__(self, inner: Drafter) -> None:
        self.name, self.observes_prompt = inner.name, inner.observes_prompt
        self.enough_prompt_rows, self._inner = inner.enough_prompt_rows, inner
        #: By position.
        self._rows: dict[int, Predictions] = {}
        self._step: tuple[Tree, Predictions] | None = None

    def begin(self, history: Sequence[int]) -> None:
        self._inner.sampling, self._inner.image_rows = self.sampling, self.image_rows
        self._inner.begin(history)
        self._length = len(history)

    def draft(self, budget: int) -> Tree:
        self._inner.step_seconds = self.step_seconds
        return self._inner.draft(budget)

    def observe_prompt(self, start: int, tokens: Sequence[int], predictions: Predictions) -> None:
        self._inner.observe_prompt(start, tokens, predictions)
        for row in range(len(tokens)):
            self._note(start + row, predictions, row)

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        self._inner.observe(tree, predictions)
        self._step = tree, predictions

    def extend(self, tokens: Sequence[int]) -> None:
        self._inner.extend(tokens)
        if self._step:
            (tree, predictions), self._step, row = self._step, None, 0
            for position, token in enumerate(tokens, self._length - 1):
                self._note(position, predictions, row)
                row = tree.child(row, token) or 0
        self._length += len(tokens)

    def transcript(self, history: list[int], prompt_tokens: int) -> Transcript | None:
        """From the first row that was observed: a cached start was an earlier answer's."""
        first = last = len(history) - 1
        while first - 1 in self._rows:
            first -= 1
        if not first < prompt_tokens <= last:
            return None
        # The last token has no prediction, and none is taught.
        rows = [self._rows[position] for position in (*range(first, last), last - 1)]
        predictions = Predictions(
            np.concatenate([row.ids for row in rows]),
            np.concatenate([row.probabilities for row in rows]),
        )
        return Transcript(history[first:], prompt_tokens - first, predictions)

    def _note(self, position: int, predictions: Predictions, row: int) -> None:
        own = predictions.rows(row, row + 1)
        self._rows[position] = Predictions(own.ids.copy(), own.probabilities.copy())
