"""Runs a text through the bundle's own operators, and rounds each int4 matrix as the text arrives.

There are two copies of each value: the float model's, and that of the model as rounded so far.
Only one operator's weights are in memory at a time.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from edgespec.bundle.ops import Linear, Operator, SharedAttention
from edgespec.bundle.ops.forward import Ancestry, Caches, ForwardPass, Product
from edgespec.bundle.ops.sparse_experts import route
from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile
from edgespec.errors import ExportError
from edgespec_export.blueprint import Blueprint, MatrixRecipe, VectorRecipe, name_of
from edgespec_export.float_weights import FloatWeights
from edgespec_export.gptq import Samples, round_with_feedback
from edgespec_export.quantise import TABLES, Arrays, Scheme, nearest_int4


class _Chunk(dict[str, Floats]):
    """Its values by name, and its keys and values for the layers that share them."""

    def __init__(self) -> None:
        self.caches: Caches = []


#: For each chunk of the text.
_Values = list[_Chunk]
_NO_CACHE = np.empty(0, np.float32), np.empty(0, np.float32)


class Calibration:
    def __init__(
        self,
        blueprint: Blueprint,
        weights: FloatWeights,
        schemes: Mapping[str, Scheme],
        text: Callable[[], Sequence[Sequence[int]]],
    ) -> None:
        """`schemes` has the matrices to round. `text` gives chunks of tokens."""
        self._schemes = schemes
        self._chunks = chunks = text() if schemes else []
        self._weights = _LoadedWeights(blueprint, weights)
        self._ancestries = {n: Ancestry.of(range(-1, n - 1)) for n in set(map(len, chunks))}
        graph = blueprint.graph(blueprint.outline(blueprint.schemes("fp32")), "fp32")
        self._results = self._run(graph.operators)
        self._ready: dict[str, list[Arrays]] = {}

    def arrays(self, name: str) -> list[Arrays]:
        """For one run of rows after another. Ask in about the order of the operators."""
        while name not in self._ready:
            self._ready.update([next(self._results)])
        return self._ready.pop(name)

    def _run(self, operators: Sequence[Operator]) -> Iterator[tuple[str, list[Arrays]]]:
        last_reader = {name: op for op in operators for name in op.reads}
        exact = [_Chunk() for _ in self._chunks]
        rounded = [_Chunk() for _ in self._chunks]
        shared = {op.source for op in operators if isinstance(op, SharedAttention)}
        for op in operators:
            self._weights.forget()
            matrices = (getattr(op, field.name) for field in dataclasses.fields(op))
            names = [name_of(m) for m in matrices if isinstance(m, Matrix)]
            pending = [name for name in names if name in self._schemes]
            # Experts see other rows in the two models, so their errors cannot be compared.
            exact_inputs = self._compute(op, exact, keep=isinstance(op, Linear) and bool(pending))
            for index, name in enumerate(pending):
                seen = self._inputs(op, rounded, pending[index:])
                samples = {rows: Samples(np.concatenate(seen.pop(rows))) for rows in list(seen)}
                if isinstance(op, Linear):
                    samples = {
                        r: _with_errors(s, exact_inputs, op.residual, exact, rounded)
                        for r, s in samples.items()
                    }
                yield name, self._round(name, samples)
                del samples
            self._compute(op, rounded)
            for values in (*exact, *rounded):
                for name in [name for name in values if last_reader.get(name) is op]:
                    del values[name]
                values.caches = [
                    kv if source in shared else _NO_CACHE for source, kv in enumerate(values.caches)
                ]

    def _compute(self, op: Operator, values: _Values, keep: bool = False) -> list[Floats]:
        """Adds the operator's output, and can keep the inputs of its matrix."""
        kept = []

        def multiply(x: Floats, matrix: Matrix, weights: WeightFile) -> Floats:
            if keep:
                kept.append(x)
            return x @ weights.dequantise(matrix).T

        for chunk, output in zip(values, self._outputs(op, values, multiply), strict=True):
            if not np.isfinite(output).all():
                raise ExportError(
                    "The model computes NaN or infinity on the calibration text; "
                    "download or save the checkpoint again."
                )
            chunk[op.output] = output
        return kept

    def _inputs(
        self, op: Operator, values: _Values, pending: list[str]
    ) -> dict[range, list[Floats]]:
        """Of the first pending matrix, by the rows that they meet: all, or one expert's."""
        seen = collections.defaultdict(list)

        def multiply(x: Floats, matrix: Matrix, weights: WeightFile) -> Floats:
            if name_of(matrix) == pending[0]:
                seen[_rows_of(matrix)].append(x)
            if name_of(matrix) in pending:
                return np.zeros((len(x), matrix.outputs), np.float32)
            return x @ weights.dequantise(matrix).T

        collections.deque(self._outputs(op, values, multiply), maxlen=0)
        return seen

    def _outputs(self, op: Operator, values: _Values, multiply: Product) -> Iterator[Floats]:
        for tokens, chunk in zip(self._chunks, values, strict=True):
            ancestry = self._ancestries[len(tokens)]
            forward = ForwardPass(
                self._weights, tokens, ancestry, 32, multiply, route, caches=chunk.caches
            )
            yield op.compute(chunk, forward)

    def _round(self, name: str, samples: dict[range, Samples]) -> list[Arrays]:
        """Experts that the text never chose are rounded to nearest."""
        matrix, size = torch.from_numpy(self._weights.loaded(name)), self._schemes[name].group_size
        step, pieces = len(next(iter(samples), range(len(matrix)))), []
        for start in range(0, len(matrix), step):
            rows, seen = matrix[start : start + step], samples.pop(range(start, start + step), None)
            result = round_with_feedback(rows, seen, size) if seen else nearest_int4(rows, size)
            rows.copy_(result.floats())
            pieces.append(result.arrays())
        return pieces


def calibration_bytes(matrix: MatrixRecipe, tokens: int) -> int:
    """Six copies of its inputs, the Hessian and its factor, and the matrix with its errors."""
    return 4 * matrix.inputs * (6 * tokens + 2 * matrix.inputs + 2 * matrix.outputs)


def _with_errors(
    samples: Samples,
    exact_inputs: list[Floats],
    residual: str | None,
    exact: _Values,
    rounded: _Values,
) -> Samples:
    errors = np.concatenate(exact_inputs)
    errors -= samples.inputs
    if residual is None:
        return Samples(samples.inputs, errors)
    pairs = zip(exact, rounded, strict=True)
    return Samples(
        samples.inputs, errors, np.concatenate([a[residual] - b[residual] for a, b in pairs])
    )


def _rows_of(matrix: Matrix) -> range:
    """An outline starts at offset 0, so a slice's offset tells its first row."""
    first = matrix.values.offset // (matrix.values.nbytes // matrix.outputs)
    return range(first, first + matrix.outputs)


class _LoadedWeights(WeightFile):
    """In place of the file, which is not written yet."""

    def __init__(self, blueprint: Blueprint, weights: FloatWeights) -> None:
        self._recipes, self._matrices = blueprint.recipes, blueprint.matrices
        self._weights = weights
        self._loaded: dict[str, Floats] = {}

    def read(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        recipe = self._recipes[tensor.name]
        assert not isinstance(recipe, MatrixRecipe)
        values = (
            self._weights.vector(recipe).numpy() if isinstance(recipe, VectorRecipe) else recipe
        )
        return values[start:stop]

    def dequantise(self, matrix: Matrix, start: int = 0, stop: int | None = None) -> Floats:
        rows, recipe = _rows_of(matrix)[start:stop], self._matrices[name_of(matrix)]
        if recipe.role not in TABLES:
            return self.loaded(name_of(matrix))[rows.start : rows.stop]
        few = dataclasses.replace(recipe, parts=(recipe.parts[0].narrow(rows.start, len(rows)),))
        embedded: Floats = self._weights.matrix(few).numpy()
        return embedded

    def loaded(self, name: str) -> Floats:
        if name not in self._loaded:
            recipe = self._matrices[name]
            matrix = self._weights.matrix(recipe).numpy()
            if recipe.mean_of:
                other, runs = self.loaded(recipe.mean_of[0]), recipe.mean_of[1]
                mean = np.mean([other[run.start : run.stop].mean(0) for run in runs], axis=0)
                matrix = np.vstack([matrix, mean])
            self._loaded[name] = matrix
        return self._loaded[name]

    def forget(self) -> None:
        self._loaded.clear()
