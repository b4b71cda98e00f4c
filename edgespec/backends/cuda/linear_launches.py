"""The launches of Embed, Linear and Head."""

from collections.abc import Iterator
from typing import Any

from edgespec.backends.cuda import arguments, tuning
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.launcher import Launcher, matrix_at
from edgespec.backends.cuda.layout import SPAN, TILE_OUTPUTS, Layout, divide_up

# Each takes 80 bytes for every span of the vocabulary.
_HEAD_ROWS_AT_A_TIME = 256
_PEAK_BYTES, _SHORTLIST_BYTES = 16, 64
_PREDICT_WARPS = 8
_PREDICT_SHARED_BYTES = _PREDICT_WARPS * (2 * _SHORTLIST_BYTES + 8 + 4 * (TILE_OUTPUTS + SPAN))


def embed_launches(here: Launcher) -> Iterator[Launch]:
    layout, at = Layout.of(here.op.weight), here.at
    grid = (divide_up(layout.inputs, 256), here.shape.rows, 1)
    table = matrix_at(at.weight, layout)
    embed = arguments.EmbedArguments(here.step, table, at.output, here.consumer())
    yield here.launch(f"embed<{layout.bits}, {layout.group_size}>", grid, 256, 0, embed)


def linear_launches(here: Launcher) -> Iterator[Launch]:
    at = here.at
    yield from here.prepare_rows()
    results = {"residual": at.residual, "output": at.output, "consumer": here.consumer()}
    yield linear_launch(
        here, "weight", here.records(), bias=at.bias, is_gelu=here.op.gelu, **results
    )


def linear_launch(here: Launcher, field: str, source: Any, **epilogue: Any) -> Launch:
    """With the matrix in that field of the operator."""
    layout, shape, at = Layout.of(getattr(here.op, field)), here.shape, here.at
    matrix = getattr(at, field)
    variant = here.variant("linear", layout, shape.rows)
    row_blocks = divide_up(shape.rows, variant.rows)
    grid = (row_blocks, layout.spans, tuning.count_splits(layout, shape.split_multiprocessors))
    linear = arguments.LinearArguments(
        step=here.step,
        product=here.product(matrix, layout, source, grid, variant.rows, bool(at.norm)),
        span_counters=here.scratch.counters(row_blocks * divide_up(layout.width, SPAN)),
        swiglu=layout.swiglu,
        **epilogue,
    )
    return here.launch_product(variant, grid, linear)


def head_launches(here: Launcher) -> Iterator[Launch]:
    layout, shape, at = Layout.of(here.op.weight), here.shape, here.at
    yield from here.prepare_rows()
    variant, rows = here.variant("head", layout, shape.rows), min(shape.rows, _HEAD_ROWS_AT_A_TIME)
    # `predict` repeats a token's sum with one warp, so that sum must not be split.
    splits = 1 if layout.has_planes else tuning.count_splits(layout, shape.split_multiprocessors)
    grid = (divide_up(rows, variant.rows), layout.spans, splits)
    product = here.product(at.weight, layout, here.records(), grid, variant.rows, has_norm=True)
    peaks = here.scratch.take(rows * layout.spans * _PEAK_BYTES)
    shortlists = here.scratch.take((grid[0] > 1) * rows * layout.spans * _SHORTLIST_BYTES)
    vectors = layout.vector_addresses(at.weight)
    variances = arguments.CoarseVariances(**{k: v for k, v in vectors.items() if k != "factors"})
    for first_row in range(0, shape.rows, rows):
        head = arguments.HeadArguments(
            here.step, product, at.output, peaks, shortlists, first_row, here.op.soft_cap
        )
        yield here.launch_product(variant, grid, head)
        predict = arguments.PredictArguments(head, variances, at.predictions)
        threads = 32 * _PREDICT_WARPS
        yield here.launch("predict", (rows, 1, 1), threads, _PREDICT_SHARED_BYTES, predict)
