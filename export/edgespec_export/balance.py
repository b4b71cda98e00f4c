"""Moves a few channels' great size from the activations into the weights, before int8 rounds both.

A channel is divided by a factor where it is made, and multiplied by it where it is used, so the
model computes the same. The idea is SmoothQuant's (Xiao et al., 2023).
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

_LARGEST_FACTOR = 32


@dataclass(frozen=True)
class Junction:
    """Tensors whose rows scale some channels, and the only matrices that read those channels."""

    producers: list[str]
    consumers: list[str]
    #: Whether the one producer is a norm, whose output calibration saw.
    follows_norm: bool = False


class Balance:
    def __init__(
        self,
        junctions: Iterable[Junction],
        tensors: Mapping[str, torch.Tensor],
        importance: Mapping[str, torch.Tensor],
    ) -> None:
        self._row_divisors: dict[str, torch.Tensor] = {}
        self._column_factors: dict[str, torch.Tensor] = {}
        for junction in junctions:
            matrices = (tensors[name].flatten(0, -2) for name in junction.consumers)
            weights = sum(matrix.float().square().sum(0) for matrix in matrices)
            measured = junction.producers[0] if junction.follows_norm else junction.consumers[0]
            factors = _factors(importance[measured], weights)
            self._row_divisors |= dict.fromkeys(junction.producers, factors)
            self._column_factors |= dict.fromkeys(junction.consumers, factors)

    def apply(self, name: str, rows: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """Some rows of the tensor `name`, as float32."""
        rows = rows.float()
        if name in self._row_divisors:
            divisors = self._row_divisors[name][first_row : first_row + len(rows)]
            rows = rows / (divisors if rows.ndim == 1 else divisors[:, None])
        return rows * self._column_factors[name] if name in self._column_factors else rows


def _factors(activation_squares: torch.Tensor, weight_squares: torch.Tensor) -> torch.Tensor:
    """Gives a channel's activations and weights the same size, which minimises both errors."""
    # A channel that the calibration text left idle may wake up on other text.
    floored = activation_squares.clamp(min=0.05 * activation_squares.median())
    factors = (floored / weight_squares) ** 0.25
    factors = (factors / factors.nanmedian()).nan_to_num(1, posinf=1)
    return factors.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
