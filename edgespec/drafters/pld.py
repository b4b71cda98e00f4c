import array

from edgespec.drafters.base import HistoryDrafter
from edgespec.tree import Tree

_LONGEST_NGRAM = 3
_DRAFT_LENGTH = 10


class PromptLookup(HistoryDrafter):
    """What followed the earliest occurrence of the last few tokens (Saxena, 2023)."""

    name = "pld"

    def draft(self, budget: int) -> Tree:
        history = self.history
        words = array.array("i", history)
        text, width = words.tobytes(), words.itemsize
        for n in range(_LONGEST_NGRAM, 0, -1):
            found = text.find(pattern := text[-n * width :])
            while found > 0 and found % width:
                found = text.find(pattern, found + 1)
            # If the earliest is too near the end, so is every other.
            start = found // width + n
            if start + _DRAFT_LENGTH <= len(history):
                return Tree.chain([history[-1], *history[start : start + _DRAFT_LENGTH]][:budget])
        return Tree.chain(history[-1:])
