"""What the topics' chat remembers."""

import time

# Far beyond what most contexts hold, and within the service's limits on a request.
_MOST_TURNS, _MOST_CHARACTERS = 2048, 100_000


class History:
    def __init__(self) -> None:
        self._turns: list[tuple[str, str]] = []
        self._last_s = 0.0

    def recall(self, forget_after_s: float) -> list[tuple[str, str]]:
        """After a silence, the next question is likely another visitor's."""
        if time.monotonic() - self._last_s >= forget_after_s:
            self.clear()
        return list(self._turns)

    def add(self, question: str, answer: str) -> None:
        turns = self._turns
        turns += [("user", question), ("assistant", answer)]
        self._last_s = time.monotonic()
        # Half at a time, since each cut makes the service compute the rest again.
        while len(turns) > _MOST_TURNS or sum(len(text) for _, text in turns) > _MOST_CHARACTERS:
            del turns[: max(2, len(turns) // 4 * 2)]

    def clear(self) -> None:
        self._turns.clear()
