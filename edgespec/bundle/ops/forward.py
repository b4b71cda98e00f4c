"""What the operators' NumPy definitions share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile
from edgespec.tree import NO_STATES, StateRows

_OUTPUTS_AT_A_TIME = 4096

Product = Callable[[Floats, Matrix, WeightFile], Floats]
#: From a SparseExperts and its router's logits to each row's experts and gates.
Router = Callable[[Any, WeightFile, Floats], tuple[NDArray[np.bool_], Floats]]


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    normalised: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
    return normalised


def silu(x: Floats) -> Floats:
    activated: Floats = x / (1 + np.exp(np.minimum(-x, 80)))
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

    def normalise(self, x: Floats, gain: Tensor | None, epsilon: float) -> Floats:
        """RMSNorm, if there is a gain."""
        return x if gain is None else rms_norm(x, self.weights.read(gain), epsilon)
