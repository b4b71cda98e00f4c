from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np

from edgespec.errors import OptionError
from edgespec.sampling import Sampling
from edgespec.tree import MAX_TREE_ROWS, Predictions, Tree


class Drafter(ABC):
    """A bad draft costs time, but cannot change the answer on a batch-invariant backend."""

    name: str = "custom"
    #: Whether it keeps something from one request to the next, and so can start warm.
    learns = True
    #: For one that is chosen by name: the `Resources` that its constructor takes as keywords, and
    #: those among them that it cannot do without.
    reads: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    #: Whether `observe_prompt` should see every row of the prompt. That costs a head per row.
    observes_prompt = False
    #: Only so many of the last rows, if that is enough for it.
    enough_prompt_rows: int | None = None
    #: What `tree_size="auto"` does: follow how recent drafts did; cut each draft where its
    #: `chances` stop paying for rows; or verify whatever is drafted.
    sizing: Literal["recent drafts", "chances", "whole"] = "recent drafts"
    #: Below this, it cannot guess at all.
    least_rows = 1
    #: With 1, not even the tokens that a grammar forces are drafted.
    most_rows = MAX_TREE_ROWS
    #: How the target chooses its tokens. It is set before each `begin`.
    sampling = Sampling()
    #: The rows of images, which the target has and the history leaves out. It is set before each
    #: `begin`. A token's position in the target is its index in the history plus this.
    image_rows = 0
    #: How long a step has taken of late. It is set before each `draft`, and is None where drafts
    #: must not depend on times.
    step_seconds: float | None = None
    #: For one that reads a draft head: the methods of those that it can use. Empty is any.
    head_methods: tuple[str, ...] = ()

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

    learns = False
    history: list[int]

    def begin(self, history: Sequence[int]) -> None:
        self.history = list(history)

    def extend(self, tokens: Sequence[int]) -> None:
        self.history += tokens


def check_draft(tree: Tree, root: int, budget: int, vocab_size: int) -> None:
    """A user's drafter may be wrong, and a wrong root would change the answer."""
    if not (
        isinstance(tree, Tree)
        and len(tree) == len(tree.parents) == len(tree.chances or tree) <= budget
        and all(isinstance(number, int | np.integer) for number in (*tree.tokens, *tree.parents))
        and (tree.tokens[:1], tree.parents[:1]) == ([root], [-1])
        and all(0 <= parent < row for row, parent in enumerate(tree.parents) if row)
        and 0 <= min(tree.tokens) <= max(tree.tokens) < vocab_size
    ):
        raise OptionError(
            f"The drafter proposed {str(tree)[:200]}; return a Tree of at most {budget} rows that "
            f"starts with token {root}, has parents before children, and ids below {vocab_size}."
        )
