"""A mixture of experts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.ops.base import Operator, is_vector
from edgespec.bundle.ops.forward import ForwardPass, gelu, product, rms_norm, silu
from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile

MAX_EXPERTS = 512


@dataclass(frozen=True)
class SparseExperts(Operator):
    """Optional RMSNorm, a router, the weighted sum of the experts that it chose, and a residual.

    With `top_k`, the gates are the largest shares of a softmax, and `normalise_gates` makes them
    add up to 1. With 0, they are the positive logits, and it divides them by their RMS.

    `up` and `down` hold one expert after another. If `up` has twice the rows that `down` has
    inputs, an expert is gated, and its first half goes through the activation. The activation is
    SiLU or `gelu`, after an optional mean has been taken off and an optional RMSNorm. That mean is
    one more row of the router.
    """

    input: str
    output: str
    experts: int
    router: Matrix
    up: Matrix
    down: Matrix
    top_k: int = 0
    normalise_gates: bool = False
    gate_scales: Tensor | None = None
    activation_norm: Tensor | None = None
    norm: Tensor | None = None
    epsilon: float = 0.0
    residual: str | None = None
    gelu: bool = False

    always_written = (
        *("norm", "gate_scales", "activation_norm", "residual"),
        *("top_k", "normalise_gates", "epsilon"),
    )

    @property
    def is_gated(self) -> bool:
        return self.up.outputs == 2 * self.experts * self.down.inputs

    @property
    def subtracts_mean(self) -> bool:
        return self.router.outputs > self.experts

    def expert(self, index: int) -> tuple[Matrix, Matrix]:
        """Its parts of `up` and `down`."""
        up_rows, down_rows = self.up.outputs // self.experts, self.router.inputs
        return self.up.rows(index * up_rows, up_rows), self.down.rows(index * down_rows, down_rows)

    @property
    def output_width(self) -> int:
        return self.router.inputs

    @property
    def stacks(self) -> dict[str, int]:
        return {"up": self.experts, "down": self.experts}

    def fits(self, widths: Mapping[str, int]) -> bool:
        hidden, inner = self.router.inputs, self.down.inputs
        return (
            all(matrix.is_well_formed() for matrix in (self.router, self.up, self.down))
            and self.router.bits == 32
            and 0 <= self.top_k <= self.experts
            and 0 < self.experts <= MAX_EXPERTS
            and self.router.outputs - self.experts in (0, 1)
            and self.up.outputs in (self.experts * inner, 2 * self.experts * inner)
            and self.down.outputs == self.experts * hidden
            and all(widths.get(name) == hidden == self.up.inputs for name in self.reads)
            and is_vector(self.norm, hidden)
            and is_vector(self.gate_scales, self.experts)
            and is_vector(self.activation_norm, inner)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        weights, inner = forward.weights, self.down.inputs
        x = forward.normalise(values[self.input], self.norm, self.epsilon)
        logits = product(x, self.router, weights)
        chosen, gates = forward.router(self, weights, logits[:, : self.experts])
        y = np.zeros_like(x) if self.residual is None else values[self.residual].copy()
        for expert in np.flatnonzero(chosen.any(axis=0)):
            rows, (up, down) = chosen[:, expert], self.expert(int(expert))
            projected = forward.multiply(x[rows], up, weights)
            mean = logits[rows, -1:] if self.subtracts_mean else np.float32(0)
            z = forward.normalise(projected[:, :inner] - mean, self.activation_norm, self.epsilon)
            z = (gelu if self.gelu else silu)(z)
            activated = z * projected[:, inner:] if self.is_gated else z
            y[rows] += forward.multiply(activated * gates[rows, expert][:, None], down, weights)
        return y


def route(
    op: SparseExperts, weights: WeightFile, logits: Floats
) -> tuple[NDArray[np.bool_], Floats]:
    """Which experts each row chooses, and its gates. A tie goes to the lower expert."""
    if op.top_k:
        chosen = np.argsort(-logits, axis=1, kind="stable").argsort(axis=1) < op.top_k
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        total = (shares * chosen if op.normalise_gates else shares).sum(axis=1, keepdims=True)
        gates = shares * chosen / total
    else:
        chosen, gates = logits > 0, np.maximum(logits, 0)
        if op.normalise_gates:
            gates = rms_norm(gates, np.ones(op.experts, np.float32), op.epsilon)
    return chosen, gates if op.gate_scales is None else gates * weights.read(op.gate_scales)
