"""The launches of SparseExperts. kernels/cuda/experts.cuh explains them."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from edgespec.backends.cuda import arguments, tuning
from edgespec.backends.cuda.driver import Launch
from edgespec.backends.cuda.linear_launches import (
    linear_launches,
    matrix_at,
    prepare_rows,
    room_to_merge,
)
from edgespec.backends.cuda.operands import (
    EXPERTS_READ_AT,
    FLOAT_BYTES,
    Operands,
    Scratch,
    StepShape,
)
from edgespec.backends.cuda.packing import TILE_OUTPUTS, Layout, divide_up
from edgespec.native.binding import OperatorRecord
from edgespec.tree import MAX_TREE_ROWS

_ROUTE_THREADS = 512
_UNION_BYTES = ctypes.sizeof(arguments.Union)


class ExpertLaunches:
    def __init__(
        self, op: OperatorRecord, at: Operands, shape: StepShape, scratch: Scratch
    ) -> None:
        self._op, self._at, self._shape, self._scratch = op, at, shape, scratch
        self._step, e = arguments.StepView(at.step, shape.rows), op.experts
        self._up, self._down = Layout.of(e.up), Layout.of(e.down, narrow=True)
        self._rows, self._batches = (
            min(shape.rows, MAX_TREE_ROWS),
            divide_up(shape.rows, MAX_TREE_ROWS),
        )
        is_bounded = e.top_k and not shape.dense_experts
        self._slots = min(e.count, self._rows * e.top_k) if is_bounded else e.count
        self._logits = scratch.take(shape.rows * op.weight.outputs * FLOAT_BYTES)
        self._gates = scratch.take(shape.rows * e.count * FLOAT_BYTES)
        self._unions = scratch.take(self._batches * _UNION_BYTES)
        self._projected_width = self._up.tiles * TILE_OUTPUTS
        self._projected = scratch.take(
            self._rows * self._slots * self._projected_width * FLOAT_BYTES
        )

    def __iter__(self) -> Iterator[Launch]:
        op, at, gpu, scratch = self._op, self._at, self._shape.gpu, self._scratch
        up, down = self._up, self._down
        yield from self._route()
        project = tuning.linear_variant(up, self._rows, "project_experts")
        contract = tuning.linear_variant(down, self._rows, "contract_experts")
        source = arguments.Activations(at.input, at.norm, up.inputs)
        prepared = yield from prepare_rows(self._step, source, up, project, scratch)
        records = scratch.take(
            self._slots * down.chunks * contract.rows * contract.row_record_bytes
        )

        up_columns = divide_up(self._slots * up.tiles, tuning.BLOCK_TILES)
        up_grid = (1, up_columns, tuning.project_splits(up, op.experts, gpu))
        split_chunks, down_splits = tuning.contract_splits(down, op.experts, gpu)
        down_grid = (1, divide_up(down.tiles, tuning.BLOCK_TILES), down_splits)
        projecting = arguments.LinearArguments(
            step=self._step,
            matrix=matrix_at(at.up, up),
            source=source,
            prepared=prepared,
            output=self._projected,
            epsilon=op.epsilon,
            window_records=tuning.WINDOW_RECORDS,
            **room_to_merge(up_grid, project, scratch),
        )
        projecting.matrix.width = self._slots * self._projected_width
        contracting = arguments.LinearArguments(
            step=self._step,
            matrix=matrix_at(at.down, down),
            prepared=records,
            residual=at.residual,
            **room_to_merge(down_grid, contract, scratch),
        )

        for batch in range(self._batches):
            first_row = projecting.first_row = contracting.first_row = batch * MAX_TREE_ROWS
            contracting.output = at.output + first_row * down.width * FLOAT_BYTES
            union, e = self._unions + batch * _UNION_BYTES, op.experts
            experts = arguments.Experts(union, e.stride, e.count, self._slots, split_chunks)
            yield _product(project, up_grid, projecting, experts)
            yield self._activate(experts, first_row, records, contract.rows)
            yield _product(contract, down_grid, contracting, experts)

    def _route(self) -> Iterator[Launch]:
        op, at, shape = self._op, self._at, self._shape
        router = replace(at, residual=0, output=self._logits)
        yield from linear_launches(op, router, shape, self._scratch, shape.rows)
        route = arguments.RouteArguments(
            step=self._step,
            logits=self._logits,
            gate_scales=at.gate_scales,
            gates=self._gates,
            unions=self._unions,
            experts_read=at.scratch + EXPERTS_READ_AT,
            experts=op.experts.count,
            logit_width=op.weight.outputs,
            top_k=op.experts.top_k,
            normalise_gates=op.experts.normalise_gates,
            is_dense=shape.dense_experts,
            epsilon=op.epsilon,
        )
        yield Launch("route", (self._batches, 1, 1), _ROUTE_THREADS, 4 * _ROUTE_THREADS, route)

    def _activate(self, experts: Any, first_row: int, records: int, block_rows: int) -> Launch:
        op, width = self._op, self._down.inputs
        has_mean = op.weight.outputs > experts.count
        activate = arguments.ActivateArguments(
            step=self._step,
            experts=experts,
            projected=self._projected,
            means=self._logits + experts.count * FLOAT_BYTES if has_mean else 0,
            gates=self._gates,
            norm=self._at.activation_norm,
            records=records,
            first_row=first_row,
            block_rows=block_rows,
            width=width,
            projected_width=self._projected_width,
            logit_width=op.weight.outputs,
            is_gated=self._up.outputs > width,
            epsilon=op.epsilon,
        )
        grid = (divide_up(self._slots * divide_up(width, 256), 4), self._rows, 1)
        return Launch(f"activate_experts<{self._down.bits}>", grid, 128, 0, activate)


def _product(
    variant: tuning.LinearVariant, grid: tuple[int, int, int], linear: Any, experts: Any
) -> Launch:
    both = arguments.ExpertArguments(linear, experts)
    return Launch(variant.kernel, grid, variant.threads, variant.shared_bytes, both)
