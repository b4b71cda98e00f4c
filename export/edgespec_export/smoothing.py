"""SmoothQuant (Xiao et al., 2023): moves outliers from the activations into the weights.

A channel is divided by a factor where it is made, and multiplied by it where it is used, so the
model computes the same, and int8 rounds both better.
"""

from collections.abc import Iterable, Mapping

import torch

from edgespec_export.blueprint import CalibrationPoint, SmoothGroup
from edgespec_export.parts import Part
from edgespec_export.sources.base import WeightSource

_LARGEST_FACTOR = 32


class SmoothQuant:
    def __init__(
        self,
        groups: Iterable[SmoothGroup],
        source: WeightSource,
        input_squares: Mapping[CalibrationPoint, torch.Tensor],
    ) -> None:
        self._row_divisors: dict[str, torch.Tensor] = {}
        self._column_factors: dict[str, torch.Tensor] = {}
        for group in groups:
            readers = dict.fromkeys(p.name for matrix in group.consumers for p in matrix.parts)
            matrices = (source.floats(name).flatten(0, -2) for name in readers)
            weights = sum(matrix.float().square().sum(0) for matrix in matrices)
            factors = smoothing_factors(input_squares[group.consumers[0].point], weights)
            self._column_factors |= dict.fromkeys(readers, factors)
            for part in group.producers:
                divisors = self._row_divisors.setdefault(part.name, torch.ones(part.shape[0]))
                part.take(divisors).copy_(factors)

    def apply(self, part: Part, rows: torch.Tensor) -> torch.Tensor:
        """To the part's rows, in float32."""
        if part.name in self._row_divisors:
            divisors = part.take(self._row_divisors[part.name])
            rows = rows / (divisors if rows.ndim == 1 else divisors[:, None])
        factors = self._column_factors.get(part.name)
        return rows if factors is None else rows * factors


def smoothing_factors(
    activation_squares: torch.Tensor, weight_squares: torch.Tensor
) -> torch.Tensor:
    """Gives a channel's activations and weights the same size, which minimises both errors."""
    # A channel that the calibration text left idle may wake up on other text.
    floored = activation_squares.clamp(min=0.05 * activation_squares.median())
    factors = (floored / weight_squares) ** 0.25
    factors = (factors / factors.nanmedian()).nan_to_num(1, posinf=1)
    return factors.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
