"""A drafter and a tree sizer for each caller."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence

from edgespec.decoding.lessons import Lessons
from edgespec.decoding.tree_size import TreeSizer
from edgespec.drafters.base import Drafter
from edgespec.drafters.transcript import Transcript

Speculator = tuple[Drafter, TreeSizer]

# The default drafter takes 21 MB.
MOST_REMEMBERED_CALLERS = 4


class Speculators:
    """A drafter repeats what it has seen, and an answer's steps show it. So callers share none.

    The caller who has been silent for longest loses its own, and starts again with a new one.
    """

    def __init__(
        self,
        first: Speculator,
        make: Callable[[bool], Speculator],
        on_new_caller: Callable[[], None],
    ) -> None:
        """`make` is told whether the sizer may follow live times."""
        self._unused, self._make, self._on_new_caller = [first], make, on_new_caller
        self._by_age: OrderedDict[str | None, Speculator] = OrderedDict()
        self._last_caller: str | None = None
        self.lessons: Lessons | None = None

    def keep_lessons(self, saved: Mapping[str, Sequence[Transcript]]) -> Lessons:
        """Teaches each caller's drafter what is saved of it, and collects more from now on."""
        self.lessons = Lessons(MOST_REMEMBERED_CALLERS, saved)
        for caller, transcripts in self.lessons.by_caller().items():
            drafter, _ = self.of(caller)
            for transcript in transcripts if drafter.learns else ():
                transcript.teach(drafter)
        return self.lessons

    def of(self, caller: str | None) -> Speculator:
        self.turn_to(caller)
        if caller not in self._by_age:
            if len(self._by_age) == MOST_REMEMBERED_CALLERS:
                self._by_age.popitem(last=False)
            self._by_age[caller] = self._unused.pop() if self._unused else self._make(True)
        self._by_age.move_to_end(caller)
        return self._by_age[caller]

    def prepare(self) -> None:
        """Makes the next caller's now, unless there has only ever been one caller."""
        if len(self._by_age) > 1 and not self._unused:
            self._unused.append(self._make(True))

    def for_one_answer(self) -> Speculator:
        """Neither earlier answers nor the machine's load shape its drafts."""
        return self._make(False)

    def turn_to(self, caller: str | None) -> None:
        if caller != self._last_caller:
            self._on_new_caller()
        self._last_caller = caller
