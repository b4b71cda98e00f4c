"""The hidden states, which stay on the host. A pass gets them as inputs and leaves outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.onnxruntime.layout import HAS_STATE, STATE, STREAM, TAP
from edgespec.bundle.graph import Graph, Taps
from edgespec.bundle.ops import Input, Tap
from edgespec.bundle.tensors import Floats
from edgespec.tree import StateRows


@dataclass(frozen=True)
class Port:
    """An input or an output of a pass, and the columns of the hidden states that it stands for."""

    name: str
    column: int
    width: int
    scale: float = 1.0

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + self.width)


@dataclass(frozen=True)
class Ports:
    inputs: list[Port]
    taps: list[Port]

    @staticmethod
    def of(graph: Graph) -> "Ports":
        ops, widths = graph.operators, {op.output: op.output_width for op in graph.operators}
        inputs = [op for op in ops if isinstance(op, Input)]
        taps = [op for op in ops if isinstance(op, Tap)]
        return Ports(
            [Port(STATE + op.output, op.column, op.width) for op in inputs],
            [Port(TAP + op.input, op.column, widths[op.input], op.scale) for op in taps],
        )

    def with_taps(self, taps: Taps) -> "Ports":
        size = taps.hidden_size
        streams = [
            Port(f"{STREAM}{layer}", i * size, size, taps.scale)
            for i, layer in enumerate(taps.layers)
        ]
        return Ports(self.inputs, self.taps + streams)

    @property
    def state_width(self) -> int:
        return max((port.columns.stop for port in self.inputs + self.taps), default=0)

    def read(self, buffer: Floats, states: StateRows, rows: int) -> dict[str, NDArray[np.generic]]:
        """For all rows of a step at once, since an early pass may overwrite a later one's."""
        if not self.inputs:
            return {}
        sources = np.array(states.sources if len(states.sources) else [-1] * rows)
        return {HAS_STATE: sources[:, None] >= 0} | {
            port.name: buffer[sources, port.columns] for port in self.inputs
        }

    def write(self, buffer: Floats, first_row: int, outputs: Mapping[str, Floats]) -> None:
        for port in self.taps:
            x = outputs[port.name]
            buffer[first_row : first_row + len(x), port.columns] = x * np.float32(port.scale)


def reads_what_it_taps(graph: Graph) -> bool:
    """Whether an Input follows a Tap of the same columns."""
    ports, tapped = Ports.of(graph), set[int]()
    inputs, taps = iter(ports.inputs), iter(ports.taps)
    for op in graph.operators:
        if isinstance(op, Input | Tap):
            port = next(inputs if isinstance(op, Input) else taps)
            columns = range(port.column, port.column + port.width)
            if isinstance(op, Tap):
                tapped.update(columns)
            elif tapped.intersection(columns):
                return True
    return False
