"""The decoding loop. Plain decoding is the same loop with trees of one row."""

from collections.abc import Callable, Sequence

from edgespec.backends.base import Backend
from edgespec.decoding.answer import Answer
from edgespec.decoding.tree_size import TreeSizer
from edgespec.drafters.base import Drafter
from edgespec.tree import Tree


class Decoder:
    """Owns a backend's KV cache and a drafter, and serves one answer at a time."""

    def __init__(self, backend: Backend, drafter: Drafter, sizer: TreeSizer) -> None:
        self.backend = backend
        self.drafter = drafter
        self.sizer = sizer
        #: The tokens whose keys and values the backend holds. An interrupt may leave it with more.
        self.cached: list[int] = []
        #: The answer that `step` can continue.
        self.current: Answer | None = None

    def step(self, answer: Answer) -> None:
        """Adds one or more tokens to the current answer."""
        self.current = None
        known = len(answer.history)
        draft = self.drafter.draft(self.sizer.rows_to_draft()).cut_to(answer.room)
        tree = self.sizer.rows_to_verify(draft)
        predictions = self.backend.verify(tree)
        path = self._accept(tree, answer)
        self._keep(path, [tree.tokens[row] for row in path])

        if chosen := answer.history[known:]:
            self.drafter.observe(tree.tokens, predictions)
            self.drafter.extend(chosen)
            self.sizer.learn(draft, chosen)
        self.current = answer

    def _accept(self, tree: Tree, answer: Answer) -> list[int]:
        """Chooses as plain decoding would, for as long as the tree has a row for the choice."""
        path = [0]
        while True:
            token = self._choose(path[-1], answer)
            child = tree.child(path[-1], token)
            if child is None or answer.finish_reason:
                return path
            path.append(child)

    def start(self, answer: Answer, cancelled: Callable[[], bool]) -> int:
        """Computes what the cache lacks of the answer's history, and adds one token.

        Returns the number of tokens that were in the cache already.
        """
        self.current = None
        history = answer.history
        # The last token is always computed, for its logits.
        reused = _common_length(self.cached, history[:-1])
        del self.cached[reused:]
        self.backend.rewind(reused)
        self.drafter.begin(history)
        self.sizer.begin()

        end = len(history)
        for start in range(reused, end, self.backend.prefill_rows):
            if cancelled():
                return reused
            chunk = history[start : start + self.backend.prefill_rows]
            is_last = start + len(chunk) == end
            first_logit_row = 0 if self.drafter.observes_prompt else len(chunk) - is_last
            predictions = self.backend.prefill(chunk, first_logit_row)
            self.drafter.observe(chunk[first_logit_row:], predictions)
            if is_last:
                self.drafter.extend([self._choose(len(chunk) - 1, answer)])
            self._keep(range(len(chunk)), chunk)
        self.current = answer
        return reused

    def _choose(self, row: int, answer: Answer) -> int:
        token = self.backend.choose(row, answer.sampling, len(answer.history), answer.penalised)
        answer.add(token)
        return token

    def _keep(self, path: Sequence[int], tokens: list[int]) -> None:
        self.backend.keep(path)
        self.cached += tokens


def _common_length(a: list[int], b: list[int]) -> int:
    different = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(different, min(len(a), len(b)))
