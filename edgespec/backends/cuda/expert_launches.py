"""The launches of SparseExperts. kernels/cuda/experts.cuh explains them."""

from collections.abc import Iterator

from edgespec.backends.cuda import arguments, tuning
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.launcher import Launcher, matrix_at
from edgespec.backends.cuda.layout import FLOAT_BYTES, SPAN, Layout, divide_up
from edgespec.backends.cuda.linear_launches import linear_launch
from edgespec.backends.cuda.operands import EXPERTS_READ_AT
from edgespec.bundle.ops import MAX_EXPERTS
from edgespec.tree import MAX_TREE_ROWS

_ROUTE_SHARED_BYTES = 16 + 8 * 16 + 4 * 32 * 32
_PAIR_BYTES, _TILE_BYTES = 8, 16


def expert_launches(here: Launcher) -> Iterator[Launch]:
    yield from here.prepare_rows()
    yield from _Experts(here).launches()


class _Experts:
    def __init__(self, here: Launcher) -> None:
        self._here, op, shape, take = here, here.op, here.shape, here.scratch.take
        self._up, self._down, count = Layout.of(op.up), Layout.of(op.down), op.experts
        # Results for every row and expert of a whole chunk would take too much memory.
        is_batched = shape.dense_experts and not self._down.narrow
        self._rows = rows = min(shape.rows, MAX_TREE_ROWS) if is_batched else shape.rows
        self._pairs = pairs = rows * (count if shape.dense_experts else op.top_k or count)

        usual_rows = divide_up(rows * tuning.usual_experts(op), count)
        wanted_rows = rows if shape.dense_experts else min(rows, 2 * usual_rows)
        self._tile_rows = here.variant("multiply_experts", self._up, wanted_rows).rows
        most_tiles = count * divide_up(rows, self._tile_rows)
        self._tiles = min(pairs, most_tiles, count + pairs // self._tile_rows)

        self._logits = take(shape.rows * op.router.outputs * FLOAT_BYTES)
        self._gates = take(shape.rows * count * FLOAT_BYTES)
        words = divide_up(rows, 32) * count
        sizes = 4 * words, 4 * words, pairs * _PAIR_BYTES, self._tiles * _TILE_BYTES, 8
        self._lists = arguments.ExpertLists(*map(take, sizes), count, 0, self._tile_rows)
        self._projected = take(pairs * self._up.outputs * FLOAT_BYTES)
        records = take(pairs * self._down.chunks * self._down.row_record_bytes)
        self._activated = arguments.Records(records, self._down.chunk_inputs, pairs)

    def launches(self) -> Iterator[Launch]:
        here, rows = self._here, self._here.shape.rows
        assert here.link.intake
        yield linear_launch(
            here, "router", here.link.intake.router_records(rows), output=self._logits
        )
        first_batch = [
            self._route(),
            self._multiply("up", self._projected, reads_pairs=False),
            self._activate(),
            *([self._accumulate()] if self._down.narrow else self._multiply_and_combine()),
        ]
        for first_row in range(0, rows, self._rows):
            for launch in first_batch:
                record = type(launch.arguments).from_buffer_copy(launch.arguments)
                record.lists.first_row = first_row
                yield here.launch(
                    launch.kernel, launch.grid, launch.threads, launch.shared_bytes, record
                )

    def _route(self) -> Launch:
        here, op = self._here, self._here.op
        route = arguments.RouteArguments(
            step=here.step,
            lists=self._lists,
            logits=self._logits,
            gate_scales=here.at.gate_scales,
            gates=self._gates,
            counter=here.scratch.counters(1),
            experts_read=here.at.scratch + EXPERTS_READ_AT,
            logit_width=op.router.outputs,
            top_k=op.top_k,
            normalise_gates=op.normalise_gates,
            is_dense=here.shape.dense_experts,
            epsilon=op.epsilon,
        )
        grid = (divide_up(self._rows, 32), 1, 1)
        return here.launch("route", grid, MAX_EXPERTS, _ROUTE_SHARED_BYTES, route)

    def _multiply(self, field: str, output: int, *, reads_pairs: bool) -> Launch:
        here = self._here
        stack, matrix = getattr(here.op, field), getattr(here.at, field)
        layout = Layout.of(stack)
        variant = here.variant("multiply_experts", layout, self._tile_rows)
        splits = tuning.expert_splits(layout, here.op, here.shape.split_multiprocessors)
        grid = (self._tiles, layout.spans, splits)
        source = self._activated if reads_pairs else here.records()
        has_norm = bool(here.at.norm) and not reads_pairs
        product = here.product(matrix, layout, source, grid, variant.rows, has_norm)
        # Which expert a block reads is known only once the previous kernel has ended.
        product.prefetched_chunks = 0
        record = arguments.ExpertArguments(product, self._lists, stack.stride, output, reads_pairs)
        return here.launch_product(variant, grid, record)

    def _activate(self) -> Launch:
        here, op, down = self._here, self._here.op, self._down
        has_mean = op.router.outputs > op.experts
        activate = arguments.ActivateArguments(
            lists=self._lists,
            projected=self._projected,
            means=self._logits + op.experts * FLOAT_BYTES if has_mean else 0,
            gates=self._gates,
            norm=here.at.activation_norm,
            factors=matrix_at(here.at.down, down).factors if down.narrow else 0,
            stride=op.down.stride,
            records=self._activated,
            width=down.inputs,
            logit_width=op.router.outputs,
            is_gated=self._up.outputs > down.inputs,
            is_gelu=op.gelu,
            epsilon=op.epsilon,
        )
        warps = self._pairs * divide_up(down.inputs, 256)
        blocks = min(divide_up(warps, 4), 16 * here.shape.gpu.multiprocessors)
        return here.launch("activate_experts", (blocks, 1, 1), 128, 0, activate)

    def _multiply_and_combine(self) -> list[Launch]:
        here, at, width = self._here, self._here.at, self._down.width
        results = here.scratch.take(self._pairs * width * FLOAT_BYTES)
        combine = arguments.CombineArguments(
            here.step, self._lists, results, at.residual, at.output, here.consumer(), width
        )
        grid, shared = (divide_up(width, 256), self._rows, 1), 4 * (1 + here.op.experts)
        return [
            self._multiply("down", results, reads_pairs=True),
            here.launch("combine_experts", grid, 256, shared, combine),
        ]

    def _accumulate(self) -> Launch:
        here, at, shape, down = self._here, self._here.at, self._here.shape, self._down
        block_rows = min(max(shape.rows, 8), MAX_TREE_ROWS)
        ranges = tuning.expert_ranges(down, here.op, shape.split_multiprocessors)
        grid = (divide_up(shape.rows, block_rows), down.spans, ranges)
        accumulate = arguments.AccumulateArguments(
            step=here.step,
            lists=self._lists,
            matrix=matrix_at(at.down, down),
            stride=here.op.down.stride,
            source=self._activated,
            residual=at.residual,
            output=at.output,
            partial_sums=here.scratch.take(ranges * shape.rows * down.width * FLOAT_BYTES),
            counters=here.scratch.counters(grid[0] * grid[1]),
            consumer=here.consumer(),
            block_rows=block_rows,
        )
        stage_bytes = tuning.BLOCK_TILES * down.record_bytes + block_rows * down.row_record_bytes
        list_bytes = divide_up(here.op.experts, ranges) * _TILE_BYTES
        others = 16 + block_rows * (SPAN + 4) * FLOAT_BYTES + list_bytes
        stages, shared = tuning.fit_ring(shape.gpu, shape.tuning.stages, stage_bytes, others)
        kernel = f"accumulate_experts<{down.bits}, {down.group_size}, {stages}>"
        return here.launch(kernel, grid, 256, shared, accumulate)
