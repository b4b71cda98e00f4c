"""The launches of a matrix product."""

from collections.abc import Generator, Iterator
from typing import Any

from edgespec.backends.cuda import arguments, tuning
from edgespec.backends.cuda.driver import Launch
from edgespec.backends.cuda.operands import FLOAT_BYTES, Operands, Scratch, StepShape
from edgespec.backends.cuda.packing import TILE_OUTPUTS, Layout, divide_up
from edgespec.backends.cuda.tuning import LinearVariant
from edgespec.native import binding
from edgespec.native.binding import OperatorRecord


def matrix_at(address: int, layout: Layout) -> Any:
    return arguments.Matrix(
        address, layout.tiles, layout.chunks, layout.group_size, layout.inputs, layout.width
    )


def prepare_rows(
    step: Any, source: Any, layout: Layout, variant: LinearVariant, scratch: Scratch
) -> Generator[Launch, None, int]:
    """Returns the address of the records, or 0 if the product converts its rows itself."""
    if not variant.needs_prepared_rows:
        return 0
    rows = step.most_rows
    records = scratch.take((rows + -rows % variant.rows) * layout.chunks * variant.row_record_bytes)
    grid = (divide_up(layout.chunks * layout.chunk_inputs, 8 * 128), rows, 1)
    prepare = arguments.PrepareArguments(step, source, layout.chunks, variant.rows, records)
    yield Launch(f"prepare_rows<{layout.bits}>", grid, 128, 0, prepare)
    return records


def room_to_merge(
    grid: tuple[int, int, int], variant: LinearVariant, scratch: Scratch
) -> dict[str, int]:
    """Two fields of LinearArguments."""
    row_blocks, columns, splits = grid
    merged = row_blocks * columns * (splits > 1)
    floats = (tuning.BLOCK_TILES * TILE_OUTPUTS + 1) * variant.rows
    partial_sums = scratch.take(merged * splits * floats * FLOAT_BYTES)
    return {"partial_sums": partial_sums, "counters": scratch.counters(merged)}


def linear_launches(
    op: OperatorRecord, at: Operands, shape: StepShape, scratch: Scratch, rows_at_a_time: int
) -> Iterator[Launch]:
    gpu, step = shape.gpu, arguments.StepView(at.step, shape.rows)
    layout = Layout.of(op.weight, op.swiglu)
    variant = tuning.linear_variant(layout, shape.rows)
    source = arguments.Activations(at.input, at.norm, layout.inputs)
    prepared = yield from prepare_rows(step, source, layout, variant, scratch)

    row_blocks = divide_up(min(shape.rows, rows_at_a_time), variant.rows)
    columns, splits = divide_up(layout.tiles, tuning.BLOCK_TILES), tuning.count_splits(layout, gpu)
    grid = (row_blocks, columns, splits)
    room = room_to_merge(grid, variant, scratch)
    for first_row in range(0, shape.rows, row_blocks * variant.rows):
        linear = arguments.LinearArguments(
            step=step,
            matrix=matrix_at(at.weight, layout),
            source=source,
            prepared=prepared,
            bias=at.bias,
            residual=at.residual,
            output=at.output,
            epsilon=op.epsilon,
            swiglu=op.swiglu,
            first_row=first_row,
            only_asked_rows=op.kind == binding.HEAD,
            window_records=tuning.WINDOW_RECORDS,
            prefetched_chunks=tuning.prefetched_chunks(layout, row_blocks * columns * splits, gpu),
            **room,
        )
        yield Launch(variant.kernel, grid, variant.threads, variant.shared_bytes, linear)
