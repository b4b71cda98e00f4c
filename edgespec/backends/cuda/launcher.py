"""One operator in one graph, and the parts that the launches of all kinds share."""

from collections.abc import Iterator
from typing import Any

from edgespec.backends.cuda import arguments, tuning
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.handover import Link
from edgespec.backends.cuda.layout import FLOAT_BYTES, SPAN, Layout, divide_up
from edgespec.backends.cuda.operands import Operands, Scratch, StepShape
from edgespec.backends.cuda.tuning import ProductVariant
from edgespec.backends.record import Record

Grid = tuple[int, int, int]


class Launcher:
    def __init__(self, op: Record, at: Operands, link: Link, shape: StepShape) -> None:
        self.op, self.at, self.link, self.shape = op, at, link, shape
        self.step = arguments.StepView(at.step, shape.rows)
        self.scratch = Scratch(at.scratch)

    def launch(self, kernel: str, grid: Grid, threads: int, shared: int, record: Any) -> Launch:
        return Launch(kernel, grid, threads, shared, record, self.shape.tuning.overlaps)

    def launch_product(self, variant: ProductVariant, grid: Grid, record: Any) -> Launch:
        return self.launch(variant.kernel, grid, variant.threads, variant.shared_bytes, record)

    def variant(self, name: str, layout: Layout, rows: int) -> ProductVariant:
        return ProductVariant.of(name, layout, rows, self.shape.gpu, self.shape.tuning)

    def consumer(self) -> Any:
        """For the kernel that stores this operator's output."""
        intake = self.link.next_intake if self.shape.tuning.hands_over else None
        return intake.consumer(self.shape.rows) if intake else arguments.Consumer()

    def records(self) -> Any:
        assert self.link.intake
        return self.link.intake.records(self.shape.rows)

    def prepare_rows(self) -> Iterator[Launch]:
        """Unless the previous operator has done so."""
        intake = self.link.intake
        if intake and not (self.link.follows and self.shape.tuning.hands_over):
            consumer = intake.consumer(self.shape.rows)
            yield self.convert(self.at.input, intake.layout.inputs, consumer)

    def convert(self, values: int, width: int, consumer: Any) -> Launch:
        record = arguments.PrepareArguments(self.step, consumer, values, width)
        grid = (divide_up(width, 8 * SPAN), self.shape.rows, 1)
        return self.launch("prepare_rows", grid, 128, 0, record)

    def product(
        self, matrix: int, layout: Layout, source: Any, grid: Grid, block_rows: int, has_norm: bool
    ) -> Any:
        row_blocks, spans, splits = grid
        merged = row_blocks * spans * (splits > 1)
        partial_bytes = merged * splits * (SPAN + 1) * block_rows * FLOAT_BYTES
        blocks, shape = row_blocks * spans * splits, self.shape
        return arguments.ProductArguments(
            matrix=matrix_at(matrix, layout),
            source=source,
            partial_sums=self.scratch.take(partial_bytes),
            counters=self.scratch.counters(merged),
            has_norm=has_norm,
            epsilon=self.op.epsilon,
            prefetched_chunks=tuning.prefetched_chunks(layout, blocks, shape.gpu, shape.tuning),
        )


def matrix_at(address: int, layout: Layout) -> Any:
    factors = layout.vector_addresses(address).get("factors", 0)
    sizes = layout.tile_bytes, layout.tiles, layout.chunks, layout.inputs, layout.width
    return arguments.Matrix(address, factors, *sizes)
