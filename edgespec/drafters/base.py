from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from edgespec.sampling import Sampling
from edgespec.tree import Predictions, Tree


class Drafter(ABC):
    """A bad draft costs time, but can never change the answer."""

    name: str = "custom"
    #: Whether `observe_prompt` should see every row of the prompt. That costs a head per row.
    observes_prompt = False
    #: What `tree_size="auto"` does: follow how recent drafts did; cut each draft where its
    #: `chances` stop paying for rows; or verify whatever is drafted.
    sizing: Literal["recent drafts", "chances", "whole"] = "recent drafts"
    #: How the target chooses its tokens. It is set before each `begin`.
    sampling = Sampling()

    @abstractmethod
    def begin(self, history: Sequence[int]) -> None:
        """Replaces the history with that of a new request."""

    @abstractmethod
    def extend(self, tokens: Sequence[int]) -> None:
        """Appends the tokens that the target chose to the history."""

    @abstractmethod
    def draft(self, budget: int) -> Tree:
        """At most `budget` rows, of which the first is the history's last token."""

    def observe(self, tree: Tree, predictions: Predictions) -> None:  # noqa: B027
        """Shows what the target predicted after each row, before `extend`. The tree may be cut."""

    def observe_prompt(  # noqa: B027
        self, start: int, tokens: Sequence[int], predictions: Predictions
    ) -> None:
        """The same for the history's rows from `start` on."""


class HistoryDrafter(Drafter):
    """Keeps the request's tokens in `history`."""

    history: list[int]

    def begin(self, history: Sequence[int]) -> None:
        self.history = list(history)

    def extend(self, tokens: Sequence[int]) -> None:
        self.history += tokens
