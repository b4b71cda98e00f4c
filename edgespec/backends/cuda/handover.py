"""Where each product finds its input's records, and which operator writes them."""

from dataclasses import dataclass
from typing import Any

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.layout import Layout
from edgespec.tree import MAX_CHUNK_ROWS


@dataclass(frozen=True)
class Intake:
    """The form in which an operator takes its input."""

    layout: Layout
    #: A router takes floats as well.
    router: Layout | None
    #: Which of the two buffers holds the records, and where that is.
    turn: int
    address: int
    gain: int

    def records(self, rows: int) -> Any:
        return arguments.Records(self.address, self.layout.chunk_inputs, rows)

    def router_records(self, rows: int) -> Any:
        assert self.router
        return arguments.Records(self.address + _bytes(self.layout), self.router.chunk_inputs, rows)

    def consumer(self, rows: int) -> Any:
        floats = self.router_records(rows).data if self.router else 0
        return arguments.Consumer(self.records(rows), floats, self.gain)


@dataclass(frozen=True)
class Link:
    """An operator's place between its neighbours. A Tap between two does not part them."""

    intake: Intake | None
    #: Whether it has an intake, and that takes the previous operator's output.
    follows: bool
    #: Of the next operator, if that takes this one's output.
    next_intake: Intake | None
    #: Whether any operator reads its output.
    is_read: bool
    #: Whether it comes after the last operator that writes a cache.
    is_late: bool


def buffer_bytes(links: list[Link], turn: int) -> int:
    intakes = [link.intake for link in links if link.intake and link.intake.turn == turn]
    return max(
        (_bytes(i.layout) + (_bytes(i.router) if i.router else 0) for i in intakes), default=1
    )


def _bytes(layout: Layout) -> int:
    return MAX_CHUNK_ROWS * layout.chunks * layout.row_record_bytes
