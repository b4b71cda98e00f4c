"""The table of the GPU's operators. The cuda backend and the TensorRT plugins both go by it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from edgespec.backends.cuda.attention_launches import attention_launches
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.expert_launches import expert_launches
from edgespec.backends.cuda.handover import Intake, Link
from edgespec.backends.cuda.kv_cache import kv_cache_bytes
from edgespec.backends.cuda.launcher import Launcher
from edgespec.backends.cuda.layout import Layout
from edgespec.backends.cuda.linear_launches import embed_launches, head_launches, linear_launches
from edgespec.backends.cuda.operands import Operands, StepShape
from edgespec.backends.cuda.recurrent_launches import (
    convolution_launches,
    delta_net_launches,
    recurrent_bytes,
)
from edgespec.backends.cuda.state_launches import (
    gate_launches,
    input_launches,
    norm_launches,
    tap_launches,
)
from edgespec.backends.plan import Plan
from edgespec.backends.record import Record
from edgespec.bundle.ops import (
    Embed,
    Gate,
    Head,
    Input,
    Linear,
    Norm,
    Operator,
    SharedAttention,
    SparseExperts,
    Tap,
    TreeAttention,
    TreeConvolution,
    TreeDeltaNet,
)
from edgespec.bundle.ops.fields import Role
from edgespec.bundle.tensors import Matrix


def _plain_layout(op: Operator, field: str, matrix: Matrix) -> Layout:
    return Layout.for_packing(matrix)


def _table_layout(op: Embed | Head, field: str, matrix: Matrix) -> Layout:
    return Layout.for_packing(matrix, is_table=True)


def _linear_layout(op: Linear, field: str, matrix: Matrix) -> Layout:
    return Layout.for_packing(matrix, swiglu=op.swiglu)


def _expert_layout(op: SparseExperts, field: str, matrix: Matrix) -> Layout:
    return Layout.for_packing(matrix, narrow=field == "down" and not op.top_k)


@dataclass(frozen=True)
class GpuOperator:
    #: The one that stores the output must also pass it to `Launcher.consumer`.
    launches: Callable[[Launcher], Iterator[Launch]]
    #: How each of its matrices is packed.
    layout: Callable[[Any, str, Matrix], Layout] = _plain_layout
    #: The matrix that multiplies its `input` after its `norm`, and then any router.
    intake: tuple[str, ...] = ()
    #: From the operator, the cache's slots and its bits.
    cache_bytes: Callable[[Record, int, int], int] = lambda *_: 0
    #: Whether it reads or writes the buffer of hidden states.
    uses_states: bool = False


GPU_OPERATORS: dict[type[Operator], GpuOperator] = {
    Embed: GpuOperator(embed_launches, _table_layout),
    Input: GpuOperator(input_launches, uses_states=True),
    Norm: GpuOperator(norm_launches),
    Gate: GpuOperator(gate_launches),
    Tap: GpuOperator(tap_launches, uses_states=True),
    Linear: GpuOperator(linear_launches, _linear_layout, ("weight",)),
    TreeAttention: GpuOperator(attention_launches, cache_bytes=kv_cache_bytes),
    SharedAttention: GpuOperator(attention_launches),
    TreeConvolution: GpuOperator(convolution_launches, cache_bytes=recurrent_bytes),
    TreeDeltaNet: GpuOperator(delta_net_launches, cache_bytes=recurrent_bytes),
    SparseExperts: GpuOperator(expert_launches, _expert_layout, ("up", "router")),
    Head: GpuOperator(head_launches, _table_layout, ("weight",)),
}


class OperatorLaunches:
    """`launches` in order, and the `scratch_bytes` that they use."""

    def __init__(
        self, op: Record, addresses: Mapping[str, int], link: Link, shape: StepShape
    ) -> None:
        here = Launcher(op, Operands(op, addresses), link, shape)
        is_skipped = link.is_late and shape.only_fills_caches
        self.launches = [] if is_skipped else list(GPU_OPERATORS[op.kind].launches(here))
        self.scratch_bytes = here.scratch.used_bytes


def links_of(
    plan: Plan, address_of: Callable[[int], int] = int, buffers: tuple[int, int] = (0, 0)
) -> list[Link]:
    """Two buffers take turns, since an operator still reads its own while it fills the next."""
    ops = [op for op in plan.operators if op.kind is not Tap]
    intakes = [_intake(op, address_of, index % 2, buffers) for index, op in enumerate(ops)]
    follows = [
        intake is not None and op.input.buffer == ops[index - 1].output.buffer
        for index, (op, intake) in enumerate(zip(ops, intakes, strict=True))
    ]
    handed = [intake if does else None for intake, does in zip(intakes, follows, strict=True)]
    neighbours = zip(intakes, follows, [*handed[1:], None], strict=True)
    last_cache = max((at for at, op in enumerate(plan.operators) if op.kind.cache_name), default=-1)
    return [
        Link(
            *((None, False, None) if op.kind is Tap else next(neighbours)), is_read, at > last_cache
        )
        for at, (op, is_read) in enumerate(zip(plan.operators, _are_read(plan), strict=True))
    ]


def _are_read(plan: Plan) -> list[bool]:
    wanted: set[int] = set()
    found = []
    for op in reversed(plan.operators):
        found.append(op.output.buffer in wanted)
        wanted.discard(op.output.buffer)
        wanted |= {value.buffer for value in op.given(Role.VALUE).values()}
    return found[::-1]


def _intake(
    op: Record, address_of: Callable[[int], int], turn: int, buffers: tuple[int, int]
) -> Intake | None:
    layouts = [Layout.of(getattr(op, field)) for field in GPU_OPERATORS[op.kind].intake]
    if not layouts:
        return None
    gain = 0 if op.norm is None else address_of(op.norm.offset)
    return Intake(layouts[0], layouts[1] if layouts[1:] else None, turn, buffers[turn], gain)
