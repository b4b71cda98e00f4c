"""What a method writes its programs on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from edgespec.bundle.ops import Input, Linear, Norm, Operator
from edgespec.bundle.program import Program
from edgespec.bundle.target import Target
from edgespec.bundle.tensors import Tensor
from edgespec_export.heads.checkpoint import HeadCheckpoint
from edgespec_export.heads.store import Store
from edgespec_export.parts import Size
from edgespec_export.quantise import Role


@dataclass(frozen=True)
class Operand:
    """A value that a matrix reads, and the gain of the norm that comes first, if any."""

    value: str
    width: int
    gain: Tensor | None = None
    epsilon: float = 0.0


@dataclass(frozen=True)
class HeadBuilder:
    checkpoint: HeadCheckpoint
    target: Target
    store: Store
    #: The target's checkpoint, if the user named it.
    original: str | None = None
    #: What the user should know of the result. Only its keys count.
    notes: dict[str, None] = field(default_factory=dict)
    #: What takes long to find, and holds for every reading.
    found: dict[str, torch.Tensor | None] = field(default_factory=dict)
    _operators: list[Operator] = field(default_factory=list)

    def within(self, prefix: str) -> "HeadBuilder":
        return replace(self, checkpoint=self.checkpoint.within(prefix))

    def name(self, name: str) -> str:
        """Of a value or a stored tensor."""
        return self.checkpoint.prefix + name

    def add(self, op: Operator) -> str:
        self._operators.append(op)
        return op.output

    def program(self, target_layers: int = 0, cache_of: str | None = None) -> Program:
        """Of the operators that were added since the last one."""
        operators = tuple(self._operators)
        self._operators.clear()
        return Program(operators, target_layers, cache_of)

    def gain(self, norm: str, size: Size) -> Tensor:
        name = f"{norm}.weight"
        return self.store.vector(self.name(name), self.checkpoint.take(name, size))

    def bias(self, module: str, size: Size) -> Tensor | None:
        name = f"{module}.bias"
        if not self.checkpoint.has(name):
            return None
        return self.store.vector(self.name(name), self.checkpoint.take(name, size))

    def scaled(self, value: str, width: int, factor: float) -> str:
        if factor == 1:
            return value
        return self.add(Norm(value, f"{value}.scaled", width, scale=factor))

    def final_state(self, column: int = 0, plus: str | None = None) -> str:
        """The target's, after its last norm, from the tap of its last layer."""
        width = self.target.hidden_size
        stream = self.add(Input("last_stream", width, column))
        gain, epsilon = self.final_gain(), self.target.epsilon
        return self.add(Norm(stream, "final_state", width, gain, epsilon, residual=plus))

    def final_gain(self) -> Tensor:
        return self.store.vector("target_norm", torch.from_numpy(self.target.final_gain()))

    def linear(
        self,
        name: str,
        operands: Sequence[Operand],
        parts: Sequence[torch.Tensor],
        *,
        bias: Tensor | None = None,
        residual: str | None = None,
        swiglu: bool = False,
    ) -> str:
        """A matrix over joined operands is split by columns, and the products are added."""
        role: Role = "gate and up" if swiglu else "other"
        first = 0
        for operand in operands:
            last = first + operand.width
            is_split = len(operands) > 1
            output = self.name(f"{name}.{first}-{last}" if is_split else name)
            matrix = self.store.matrix(output, [part[:, first:last] for part in parts], role)
            residual = self.add(
                Linear(
                    operand.value,
                    output,
                    matrix,
                    operand.gain,
                    operand.epsilon,
                    None if first else bias,
                    swiglu,
                    residual,
                )
            )
            first = last
        assert residual
        return residual
