"""The launches of Input, Tap, Norm and Gate."""

from collections.abc import Iterator
from typing import Any

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.launcher import Launcher
from edgespec.backends.cuda.layout import FLOAT_BYTES, divide_up
from edgespec.bundle.ops import Activation

_THREADS = 256


def input_launches(here: Launcher) -> Iterator[Launch]:
    at, width = here.at, here.op.width
    record = arguments.InputArguments(
        here.step, _columns(here, width), at.otherwise, at.output, here.consumer()
    )
    grid = (divide_up(width, _THREADS), here.shape.rows, 1)
    yield here.launch("input", grid, _THREADS, 0, record)


def tap_launches(here: Launcher) -> Iterator[Launch]:
    width = here.op.input.width
    record = arguments.TapArguments(here.step, _columns(here, width), here.at.input, here.op.scale)
    grid = (divide_up(width, _THREADS), here.shape.rows, 1)
    yield here.launch("tap", grid, _THREADS, 0, record)


def norm_launches(here: Launcher) -> Iterator[Launch]:
    op, at = here.op, here.at
    record = arguments.NormArguments(
        step=here.step,
        input=at.input,
        gain=at.gain,
        residual=at.residual,
        output=at.output,
        consumer=here.consumer(),
        width=op.width,
        groups=op.groups,
        epsilon=op.epsilon,
        scale=op.scale,
        residual_scale=op.residual_scale,
    )
    shared_bytes = FLOAT_BYTES * _THREADS // 32
    yield here.launch("norm_rows", (here.shape.rows, 1, 1), _THREADS, shared_bytes, record)


def gate_launches(here: Launcher) -> Iterator[Launch]:
    op, at = here.op, here.at
    record = arguments.GateArguments(
        step=here.step,
        input=at.input + FLOAT_BYTES * op.column,
        gate=at.gate,
        residual=at.residual,
        output=at.output,
        consumer=here.consumer(),
        width=op.width,
        input_width=op.input.width,
        gate_width=op.gate.width,
        is_gelu=op.activation == Activation.GELU,
    )
    grid = (divide_up(op.width, _THREADS), here.shape.rows, 1)
    yield here.launch("gate", grid, _THREADS, 0, record)


def _columns(here: Launcher, width: int) -> Any:
    first = here.at.states + FLOAT_BYTES * here.op.column
    return arguments.StateColumns(first, here.shape.state_width, width)
