"""The launches and the memory of TreeConvolution and TreeDeltaNet.

kernels/cuda/recurrent.cuh explains the two sides of that memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.launcher import Launcher
from edgespec.backends.cuda.layout import FLOAT_BYTES, SPAN, divide_up
from edgespec.backends.record import Record
from edgespec.bundle.ops import TreeConvolution
from edgespec.bundle.ops.tree_convolution import MAX_TAPS
from edgespec.bundle.ops.tree_delta_net import MAX_STATE_DIM
from edgespec.tree import MAX_TREE_ROWS

_THREADS = 256
_CONVOLUTION_ROWS, _TAP_BYTES = 8, 16
# Even a step of one row may first replay a path of a tree's length.
_DELTA_NET_SHARED_BYTES = MAX_TREE_ROWS * FLOAT_BYTES * (3 * MAX_STATE_DIM + 4)


@dataclass(frozen=True)
class Side:
    """The state comes first."""

    state_bytes: int
    record_bytes: int

    @staticmethod
    def of(op: Record) -> "Side":
        if op.kind is TreeConvolution:
            state, record = (op.taps - 1) * op.width, op.width
        else:
            state = op.key_dim * op.output.width
            record = op.key_heads * op.key_dim + op.output.width + op.value_heads
        return Side(FLOAT_BYTES * state, FLOAT_BYTES * record)

    @property
    def nbytes(self) -> int:
        return self.state_bytes + MAX_TREE_ROWS * self.record_bytes


def recurrent_bytes(op: Record, capacity: int, bits: int) -> int:
    return 2 * Side.of(op).nbytes


def convolution_launches(here: Launcher) -> Iterator[Launch]:
    op, at = here.op, here.at
    record = _convolution(op, here.step, at.cache)
    record.input, record.weight, record.bias = at.input, at.weight, at.bias
    record.output, record.consumer = at.output, here.consumer()
    grid = (divide_up(op.width, _THREADS), divide_up(here.shape.rows, _CONVOLUTION_ROWS), 1)
    yield here.launch("convolve", grid, _THREADS, _CONVOLUTION_ROWS * MAX_TAPS * _TAP_BYTES, record)


def delta_net_launches(here: Launcher) -> Iterator[Launch]:
    op, at, consumer = here.op, here.at, here.consumer()
    record = _delta_net(op, here.step, at.cache)
    for name in ("input", "rates", "decay", "rate_bias", "norm", "output"):
        setattr(record, name, getattr(at, name))
    record.gate = at.gate + FLOAT_BYTES * (op.gate.width - op.output.width)
    # A block can convert its head only if that is a span.
    if op.value_dim == SPAN:
        record.consumer = consumer
    yield here.launch(
        "delta_net", (op.value_heads, 1, 1), _THREADS, _DELTA_NET_SHARED_BYTES, record
    )
    if op.value_dim != SPAN and consumer.records.rows:
        yield here.convert(at.output, op.output.width, consumer)


def replay_launch(op: Record, step: int, memory: int) -> Launch:
    """It leaves the text's state on the side that is not the kept one."""
    view = arguments.StepView(step, 1)
    if op.kind is TreeConvolution:
        grid, record = (divide_up(op.width, _THREADS), 1, 1), _convolution(op, view, memory)
        return Launch("replay_convolution", grid, _THREADS, 0, record, overlaps=False)
    grid, record = (op.value_heads, 1, 1), _delta_net(op, view, memory)
    shared_bytes = _DELTA_NET_SHARED_BYTES
    return Launch("replay_delta_net", grid, _THREADS, shared_bytes, record, overlaps=False)


def _sides(op: Record, memory: int) -> Any:
    return arguments.Sides(memory, Side.of(op).nbytes // FLOAT_BYTES)


def _convolution(op: Record, step: Any, memory: int) -> Any:
    return arguments.ConvolutionArguments(
        step=step,
        sides=_sides(op, memory),
        width=op.width,
        input_width=op.input.width,
        taps=op.taps,
        is_gated=op.gated,
    )


def _delta_net(op: Record, step: Any, memory: int) -> Any:
    return arguments.DeltaNetArguments(
        step=step,
        sides=_sides(op, memory),
        key_heads=op.key_heads,
        value_heads=op.value_heads,
        key_dim=op.key_dim,
        value_dim=op.value_dim,
        gate_width=op.gate.width,
        epsilon=op.epsilon,
    )
