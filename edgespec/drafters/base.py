from abc import ABC, abstractmethod
from collections.abc import Sequence

from edgespec.tree import Predictions, Tree


class Drafter(ABC):
    """A bad draft costs time, but can never change the answer."""

    name: str
    #: Whether `observe` should see the prompt's rows too. That costs a head per row.
    observes_prompt = False

    @abstractmethod
    def begin(self, history: Sequence[int]) -> None:
        """Replaces the history with that of a new request."""

    @abstractmethod
    def extend(self, tokens: Sequence[int]) -> None:
        """Appends the tokens that the target chose to the history."""

    def observe(self, tokens: Sequence[int], predictions: Predictions) -> None:  # noqa: B027
        """Shows what the target predicted after each row, rejected ones included."""

    @abstractmethod
    def draft(self, budget: int) -> Tree:
        """At most `budget` rows, of which the first is the history's last token."""
