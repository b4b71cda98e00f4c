"""Where each product finds its input's records, and which operator writes them."""

from dataclasses import dataclass
from typing import Any

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.layout import Layout
from edgespec.backends.plan import Plan
from edgespec.native import binding
from edgespec.native.binding import ABSENT, OperatorRecord
from edgespec.tree import MAX_CHUNK_ROWS


@dataclass(frozen=True)
class Intake:
    """The form in which an operator takes its input."""

    layout: Layout
    #: A router takes floats as well.
    router: Layout | None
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
    """An operator's place between its neighbours."""

    intake: Intake | None
    #: Whether its input is the previous operator's output.
    follows: bool
    #: Of the next operator, if that takes this one's output.
    next_intake: Intake | None


def links_of(plan: Plan, weights: int = 0, buffers: tuple[int, int] = (0, 0)) -> list[Link]:
    """Two buffers take turns, since an operator still reads its own while it fills the next."""
    ops = plan.operators
    intakes = [_intake(op, weights, buffers[index % 2]) for index, op in enumerate(ops)]
    follows = [index > 0 and op.input == ops[index - 1].output for index, op in enumerate(ops)]
    handed = [intake if does else None for intake, does in zip(intakes, follows, strict=True)]
    return [Link(*parts) for parts in zip(intakes, follows, [*handed[1:], None], strict=True)]


def buffer_bytes(links: list[Link], turn: int) -> int:
    intakes = [link.intake for link in links[turn::2] if link.intake]
    return max(
        (_bytes(i.layout) + (_bytes(i.router) if i.router else 0) for i in intakes), default=1
    )


def _intake(op: OperatorRecord, weights: int, address: int) -> Intake | None:
    gain = 0 if op.norm == ABSENT else weights + op.norm
    if op.kind == binding.SPARSE_EXPERTS:
        return Intake(Layout.of(op.experts.up), Layout.of_weight(op), address, gain)
    is_product = op.kind in (binding.LINEAR, binding.HEAD)
    return Intake(Layout.of_weight(op), None, address, gain) if is_product else None


def _bytes(layout: Layout) -> int:
    return MAX_CHUNK_ROWS * layout.chunks * layout.row_record_bytes
