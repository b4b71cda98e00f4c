"""Follows a blueprint's recipes, and writes the weights file a few rows at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from edgespec.bundle.tensors import Matrix, Tensor, WeightFile, WeightWriter
from edgespec.errors import ExportError
from edgespec_export.blueprint import Blueprint, CalibrationPoint, MatrixRecipe, VectorRecipe
from edgespec_export.copying import CopyPlan
from edgespec_export.parts import Part
from edgespec_export.quantise import FLOAT32, Arrays, Scheme, quantise
from edgespec_export.smoothing import SmoothQuant
from edgespec_export.sources.base import WeightSource

# Few enough to stay in the CPU's cache through the passes of a search.
_WEIGHTS_AT_A_TIME = 1 << 18


class WeightExport:
    def __init__(
        self,
        source: WeightSource,
        input_squares: Mapping[CalibrationPoint, torch.Tensor],
        smoothing: SmoothQuant,
        writer: WeightWriter,
        written: Callable[[int], None],
    ) -> None:
        # Parts that follow each other often share one tensor, or take turns between two.
        self._floats = functools.lru_cache(2)(source.floats)
        self._input_squares = input_squares
        self._smoothing = smoothing
        self._writer = writer
        self._written = written
        self._stored: dict[str, Matrix | Tensor] = {}

    def write(
        self, blueprint: Blueprint, schemes: Mapping[str, Scheme], plan: CopyPlan
    ) -> dict[str, Matrix | Tensor]:
        for name, recipe in blueprint.recipes.items():
            if isinstance(recipe, MatrixRecipe) and name in plan.copied:
                self._stored[name] = self._write_matrix(
                    name, plan.copied[name], plan.arrays(name), recipe.inputs
                )
                self._written(recipe.outputs * recipe.inputs)
            elif isinstance(recipe, MatrixRecipe):
                self._stored[name] = self._write_matrix(
                    name, *self._round(recipe, schemes[name]), recipe.inputs
                )
            elif isinstance(recipe, VectorRecipe):
                values = torch.cat([self._rows(part, self._take(part)) for part in recipe.parts])
                self._stored[name] = self._writer.write(name, values.numpy())
            else:
                self._stored[name] = self._writer.write(name, recipe)
        return self._stored

    def _round(self, recipe: MatrixRecipe, scheme: Scheme) -> tuple[Scheme, list[Arrays]]:
        """How the matrix is stored, and its arrays for one run of rows after another."""
        pieces, importance = [], self._input_squares.get(recipe.point)
        for part, rows in self._runs(recipe):
            pieces.append(quantise(rows, scheme, importance))
            # Values under fp16, and scales and offsets otherwise.
            halves = [torch.from_numpy(a) for a in pieces[-1] if a.dtype == np.float16]
            if not all(map(_is_finite, halves)):
                raise ExportError(
                    f"Tensor {part.name} has weights too large for {scheme.name}; "
                    "export with --weights fp32."
                )
        if recipe.mean_of:
            pieces.append(quantise(self._mean(*recipe.mean_of), FLOAT32))
        return scheme, pieces

    def _runs(self, recipe: MatrixRecipe) -> Iterator[tuple[Part, torch.Tensor]]:
        step = max(1, _WEIGHTS_AT_A_TIME // recipe.inputs)
        for part in recipe.parts:
            stored = self._take(part)
            for first in range(0, len(stored), step):
                yield part, self._rows(part.narrow(first, step), stored[first : first + step])

    def _take(self, part: Part) -> torch.Tensor:
        return part.take(self._floats(part.name))

    def _rows(self, part: Part, stored: torch.Tensor) -> torch.Tensor:
        rows = self._smoothing.apply(part, stored.float())
        if not _is_finite(rows):
            raise ExportError(
                f"Tensor {part.name} holds NaN or infinity; download or save the checkpoint again."
            )
        self._written(rows.numel())
        return rows if part.scale == 1 else rows * part.scale

    def _mean(self, name: str, runs: tuple[range, ...]) -> torch.Tensor:
        file, matrix = WeightFile(self._writer.path), self._stored[name]
        assert isinstance(matrix, Matrix)
        means = [file.dequantise(matrix, r.start, r.stop).mean(0, dtype=np.float64) for r in runs]
        return torch.tensor(np.mean(means, axis=0, keepdims=True))

    def _write_matrix(self, name: str, scheme: Scheme, pieces: list[Arrays], inputs: int) -> Matrix:
        tensors = [
            self._writer.write(f"{name}.{suffix}", np.concatenate(arrays))
            for suffix, *arrays in zip(("values", "scales", "offsets"), *pieces, strict=False)
        ]
        return Matrix(scheme.bits, scheme.group_size, inputs, *tensors)


def _is_finite(tensor: torch.Tensor) -> bool:
    # One pass, and no copy: NaN and infinity both survive a minimum and a maximum.
    return all(bound.isfinite() for bound in torch.aminmax(tensor))
