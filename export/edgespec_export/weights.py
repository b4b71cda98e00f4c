"""Chooses how each matrix is stored and rounded, and writes the weights file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from edgespec.bundle.tensors import Matrix, Tensor, WeightFile, WeightWriter
from edgespec.errors import ExportError
from edgespec_export.allocation import allocate, budget_bytes, expected_losses
from edgespec_export.blueprint import Blueprint, MatrixRecipe, VectorRecipe
from edgespec_export.calibration import Calibration, calibration_bytes
from edgespec_export.copying import CopyPlan
from edgespec_export.float_weights import FloatWeights, is_finite
from edgespec_export.lazy_model import resident_bytes, widening_bytes
from edgespec_export.original import OriginalModel
from edgespec_export.quantise import FLOAT32, Arrays, Scheme, quantise
from edgespec_export.sample_texts import SampleTexts
from edgespec_export.smoothing import SmoothQuant
from edgespec_export.sources.base import WeightSource

Progress = Callable[[str, int, int], None]
Stored = dict[str, Matrix | Tensor]

# Gradients cost three times a plain pass, and the order of the matrices settles early.
_SENSITIVITY_CHUNKS = 3


@dataclass(frozen=True)
class WeightExport:
    blueprint: Blueprint
    source: WeightSource
    plan: CopyPlan
    #: Computes with `source`.
    original: Callable[[], OriginalModel]
    texts: SampleTexts
    progress: Progress

    def memory_bytes(self) -> int:
        """The larger of what the original model and calibration take."""
        matrices = [self.blueprint.matrices[name] for name in self.plan.to_int4]
        tokens = sum(map(len, self.texts.chunks())) if matrices else 0
        original = resident_bytes(self.source) + widening_bytes(self.source)
        return max([original, *(calibration_bytes(matrix, tokens) for matrix in matrices)])

    def spend(self, bits: float) -> None:
        """Changes the plan's schemes, so that the matrices that need them get more bits."""
        self.progress("Finding the matrices that need more bits", 0, 0)
        matrices = {name: self.blueprint.matrices[name] for name in self.plan.to_int4}
        modules = {p.module for m in matrices.values() if m.role != "experts" for p in m.parts}
        chunks = self.texts.chunks()
        few = chunks[:: -(-len(chunks) // _SENSITIVITY_CHUNKS)]
        sensitivities = self.original().sensitivities(modules, few)
        losses = expected_losses(matrices, FloatWeights(self.source), sensitivities)
        self.plan.schemes |= allocate(self.blueprint, losses, budget_bytes(self.blueprint, bits))

    def write(self, path: Path) -> Stored:
        floats, writer, stored = (
            FloatWeights(self.source, self._smoothing()),
            WeightWriter(path),
            Stored(),
        )
        calibration = Calibration(self.blueprint, floats, self.plan.to_int4, self.texts.chunks)
        stage, done, total = f"Writing {self.plan.weights} weights", 0, self.blueprint.parameters
        self.progress(stage, done, total)
        for name, recipe in self.blueprint.recipes.items():
            if isinstance(recipe, MatrixRecipe):
                scheme = self.plan.schemes[name]
                pieces: Iterable[Arrays]
                if name in self.plan.copied:
                    pieces = self.plan.arrays(name)
                elif scheme.bits == 4:
                    pieces = [
                        _checked(a, recipe.parts[0].name, scheme) for a in calibration.arrays(name)
                    ]
                else:
                    pieces = _rounded(recipe, scheme, floats, stored, WeightFile(path))
                stored[name] = _write_matrix(writer, name, scheme, recipe.inputs, pieces)
                done += sum(len(part.rows) for part in recipe.parts) * recipe.inputs
            elif isinstance(recipe, VectorRecipe):
                stored[name] = writer.write(name, floats.vector(recipe).numpy())
                done += recipe.length
            else:
                stored[name] = writer.write(name, recipe)
            self.progress(stage, done, total)
        return stored

    def _smoothing(self) -> SmoothQuant | None:
        # At four bits the weights' error is nearly all, and smoothing gains nothing.
        groups = self.plan.smooth_groups() if self.plan.rounding == "int8" else []
        if not groups:
            return None
        self.progress("Calibrating", 0, 0)
        points = {group.consumers[0].point for group in groups}
        squares = self.original().input_squares(self.texts.for_smoothing(), points)
        return SmoothQuant(groups, self.source, squares)


def _rounded(
    recipe: MatrixRecipe, scheme: Scheme, floats: FloatWeights, stored: Stored, file: WeightFile
) -> Iterator[Arrays]:
    for part, rows in floats.runs(recipe):
        yield _checked(quantise(rows, scheme), part.name, scheme)
    if recipe.mean_of:
        matrix, runs = stored[recipe.mean_of[0]], recipe.mean_of[1]
        assert isinstance(matrix, Matrix)
        means = [file.dequantise(matrix, r.start, r.stop).mean(0, dtype=np.float64) for r in runs]
        yield quantise(torch.tensor(np.mean(means, axis=0, keepdims=True)), FLOAT32)


def _checked(arrays: Arrays, tensor: str, scheme: Scheme) -> Arrays:
    # Values under fp16, and scales and offsets otherwise.
    if not all(is_finite(torch.from_numpy(a)) for a in arrays if a.dtype == np.float16):
        raise ExportError(
            f"Tensor {tensor} has weights too large for {scheme.name}; export with --weights fp32."
        )
    return arrays


def _write_matrix(
    writer: WeightWriter, name: str, scheme: Scheme, inputs: int, pieces: Iterable[Arrays]
) -> Matrix:
    """The values are written as they come, since a table's can take gigabytes."""
    per_group: list[Arrays] = []

    def values() -> Iterator[NDArray[Any]]:
        for own, *others in pieces:
            per_group.append(others)
            yield own

    tensors = [writer.write_rows(f"{name}.values", values())]
    for suffix, *arrays in zip(("scales", "offsets"), *per_group, strict=False):
        tensors.append(writer.write_rows(f"{name}.{suffix}", arrays))
    return Matrix(scheme.bits, scheme.group_size, inputs, *tensors)
