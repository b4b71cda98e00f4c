"""What the operators' NumPy definitions share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile
from edgespec.tree import NO_STATES, StateRows

_OUTPUTS_AT_A_TIME = 4096

#: Each TreeAttention's keys and values, as [KV heads, rows, head_dim].
Caches = list[tuple[Floats, Floats]]
Product = Callable[[Floats, Matrix, WeightFile], Floats]
#: From a SparseExperts and its router's logits to each row's experts and gates.
Router = Callable[[Any, WeightFile, Floats], tuple[NDArray[np.bool_], Floats]]


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    normalised: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
    return normalised


def silu(x: Floats) -> Floats:
    activated: Floats = x / (1 + np.exp(np.minimum(-x, 80)))
    return activated


def sigmoid(x: Floats) -> Floats:
    activated: Floats = 1 / (1 + np.exp(np.minimum(-x, 80)))
    return activated


def gelu(x: Floats) -> Floats:
    """The tanh form."""
    activated: Floats = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return activated


def product(x: Floats, matrix: Matrix, weights: WeightFile) -> Floats:
    starts = range(0, matrix.outputs, _OUTPUTS_AT_A_TIME)
    return np.hstack([x @ weights.dequantise(matrix, s, s + _OUTPUTS_AT_A_TIME).T for s in starts])


@dataclass(frozen=True)
class Ancestry:
    """visible[i, j] says that row j is row i or one of its ancestors."""

    visible: NDArray[np.bool_]

    @staticmethod
    def of(parents: Sequence[int]) -> "Ancestry":
        visible = np.eye(len(parents), dtype=np.bool_)
        for row, parent in enumerate(parents):
            if parent >= 0:
                visible[row] |= visible[parent]
        return Ancestry(visible)

    @property
    def parents(self) -> list[int]:
        """-1 for a root."""
        above = np.tril(self.visible, -1) * np.arange(1, len(self.visible) + 1)
        parents: list[int] = (above.max(axis=1) - 1).tolist()
        return parents

    @property
    def positions(self) -> Floats:
        positions: Floats = (self.visible.sum(axis=1) - 1).astype(np.float32)
        return positions


@dataclass(frozen=True)
class ForwardPass:
    """The rows of one pass. `multiply` and `router` are replaced to model a backend's rounding."""

    weights: WeightFile
    tokens: Sequence[int]
    ancestry: Ancestry
    cache_bits: int
    multiply: Product
    router: Router
    #: The buffer of hidden states, and the rows of it that this pass uses.
    states: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))
    state_rows: StateRows = NO_STATES
    #: Those so far. A program that only reads its target's starts with them.
    caches: Caches = field(default_factory=list)

    def normalise(self, x: Floats, gain: Tensor | None, epsilon: float) -> Floats:
        """RMSNorm, if there is a gain."""
        return x if gain is None else rms_norm(x, self.weights.read(gain), epsilon)
