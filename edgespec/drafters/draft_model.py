from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.base import HistoryDrafter
from edgespec.errors import BackendError
from edgespec.sampling import Rule, Sampling
from edgespec.tree import MAX_TREE_ROWS, Predictions, Tree, common_length

_FIRST_LENGTH = 5


class SmallModel(Protocol):
    """The part of a backend that drafting needs."""

    context: int
    vocab_size: int

    def append(self, tokens: Sequence[int]) -> None: ...
    def prefill(self, tokens: Sequence[int], first_logit_row: int, rule: Rule) -> Predictions: ...
    def check_finite(self, row: int) -> None: ...
    def chosen(self, row: int) -> int | None: ...
    def keep(self, path: Sequence[int]) -> None: ...
    def rewind(self, length: int) -> int: ...
    def snapshot_bytes(self) -> int: ...
    def choose(
        self, row: int, sampling: Sampling, position: int, penalised: NDArray[np.int32]
    ) -> int: ...


class ModelWithCache:
    """A small model, and the tokens that its KV cache holds. Several drafters may share one."""

    def __init__(self, model: SmallModel) -> None:
        self.model = model
        self._cached: list[int] = []

    def forget(self) -> None:
        self._cached = []

    def catch_up(self, tokens: list[int], most_left: int) -> list[int]:
        """Leaves one to `most_left` of the last tokens uncomputed, and returns those."""
        del self._cached[self.model.rewind(common_length(self._cached, tokens[:-1])) :]
        missing = tokens[len(self._cached) :]
        self.model.append(missing[:-most_left])
        self._cached += missing[:-most_left]
        return missing[-most_left:]

    def next_token(
        self, tokens: list[int], guesses: int, sampling: Sampling, image_rows: int = 0
    ) -> int:
        """A recurrent model could not take back the last `guesses`, so it never keeps them."""
        unkept = guesses if self.model.snapshot_bytes() else 0
        rest, position = self.catch_up(tokens, unkept or 2), len(tokens) + image_rows
        penalised = np.unique(
            np.array(tokens if sampling.repetition_penalty != 1 else [], np.int32)
        )
        row = len(rest) - 1
        self.model.prefill(rest, row, Rule(sampling, position, penalised))
        self.model.check_finite(row)
        if (token := self.model.chosen(row)) is None:
            token = self.model.choose(row, sampling, position, penalised)
        if not unkept:
            self.model.keep(range(len(rest)))
            self._cached += rest
        return token


class DraftModel(HistoryDrafter):
    """A chain from a small model, which samples with the noise that the target will use."""

    name = "draft-model"
    reads = ("draft_model", "vocab_size")
    needs = ("draft_model",)
    sizing = "whole"

    def __init__(self, draft_model: ModelWithCache, vocab_size: int) -> None:
        self._small, self._vocab_size = draft_model, vocab_size

    def begin(self, history: Sequence[int]) -> None:
        super().begin(history)
        self._length, self._drafted = _FIRST_LENGTH, 0
        if self._can_read(self.history):
            self._small.catch_up(self.history, 1)

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        if self._drafted:
            change = 2 if len(tokens) > self._drafted else -1
            self._length = min(max(self._length + change, 1), MAX_TREE_ROWS)

    def draft(self, budget: int) -> Tree:
        tokens, known = list(self.history), len(self.history)
        while len(tokens) - known < min(self._length, budget - 1) and self._can_read(tokens):
            try:
                guesses = len(tokens) - known
                token = self._small.next_token(tokens, guesses, self.sampling, self.image_rows)
            except BackendError:  # a logit that is not finite costs only the draft
                break
            if token >= self._vocab_size:
                break
            tokens.append(token)
        self._drafted = len(tokens) - known
        return Tree.chain(tokens[known - 1 :])

    def _can_read(self, tokens: list[int]) -> bool:
        model = self._small.model
        return len(tokens) <= model.context and max(tokens) < model.vocab_size
