"""Follows a blueprint's recipes as far as float32."""

import functools
from collections.abc import Iterator

import torch

from edgespec_export.blueprint import MatrixRecipe, VectorRecipe
from edgespec_export.parts import Part
from edgespec_export.refusals import not_finite
from edgespec_export.smoothing import SmoothQuant
from edgespec_export.sources.base import WeightSource

# Few enough to stay in the CPU's cache through the passes of a search.
_WEIGHTS_AT_A_TIME = 1 << 18


class FloatWeights:
    def __init__(self, source: WeightSource, smoothing: SmoothQuant | None = None) -> None:
        # Parts that follow each other often share one tensor, or take turns between two.
        self._floats = functools.lru_cache(2)(source.floats)
        self._rows, self._smoothing = source.rows, smoothing

    def vector(self, recipe: VectorRecipe) -> torch.Tensor:
        return torch.cat([self._finish(part, self._stored(part)) for part in recipe.parts])

    def matrix(self, recipe: MatrixRecipe) -> torch.Tensor:
        """Without the row of `mean_of`."""
        return torch.cat([rows for _, rows in self.runs(recipe)])

    def runs(self, recipe: MatrixRecipe) -> Iterator[tuple[Part, torch.Tensor]]:
        """A few rows at a time."""
        step = max(1, _WEIGHTS_AT_A_TIME // recipe.inputs)
        for part in recipe.parts:
            stored = None if recipe.role == "mapped table" else self._stored(part)
            for first in range(0, len(part.rows), step):
                run = part.narrow(first, step)
                if stored is None:
                    rows = self._rows(part.name, run.rows.start, run.rows.stop)
                else:
                    rows = stored[first : first + step]
                yield run, self._finish(run, rows)

    def _stored(self, part: Part) -> torch.Tensor:
        return part.take(self._floats(part.name))

    def _finish(self, part: Part, stored: torch.Tensor) -> torch.Tensor:
        rows = stored.float()
        if part.function:
            rows = part.function(rows, *(self._stored(each).float() for each in part.operands))
        if self._smoothing:
            rows = self._smoothing.apply(part, rows)
        if not is_finite(rows):
            raise not_finite(part.name)
        return rows if part.scale == 1 else rows * part.scale


def is_finite(tensor: torch.Tensor) -> bool:
    # One pass, and no copy: NaN and infinity both survive a minimum and a maximum.
    return all(bound.isfinite() for bound in torch.aminmax(tensor))
