"""A head's weights file. Each tensor gets its place at once, and is written when all is checked."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from edgespec.bundle.tensors import Matrix, Tensor, WeightWriter
from edgespec.errors import ExportError
from edgespec_export.float_weights import is_finite
from edgespec_export.quantise import Arrays, Role, Scheme, nearest_int4, quantise, scheme_for
from edgespec_export.refusals import not_finite
from edgespec_export.weights import Progress

_WEIGHTS_AT_A_TIME = 1 << 18


@dataclass(frozen=True)
class _Entry:
    place: Matrix | Tensor
    #: One below the other.
    parts: Sequence[torch.Tensor]


class Store:
    """A name that comes again means the same tensor, so all readings of a head share one file."""

    def __init__(self, weights: str) -> None:
        self.weights, self.bytes = weights, 0
        self._entries: dict[str, _Entry] = {}

    def matrix(self, name: str, parts: Sequence[torch.Tensor], role: Role = "other") -> Matrix:
        if name not in self._entries:
            inputs = parts[0].shape[1]
            scheme = scheme_for(self.weights, role, inputs)
            tensors = map(self._place, scheme.outline(name, sum(map(len, parts)), inputs).tensors)
            matrix = Matrix(scheme.bits, scheme.group_size, inputs, *tensors)
            self._entries[name] = _Entry(matrix, parts)
        place = self._entries[name].place
        assert isinstance(place, Matrix)
        return place

    def vector(self, name: str, *parts: torch.Tensor) -> Tensor:
        if name not in self._entries:
            dtype = "float32" if parts[0].is_floating_point() else "int32"
            tensor = self._place(Tensor(name, dtype, (sum(map(len, parts)),), 0))
            self._entries[name] = _Entry(tensor, parts)
        place = self._entries[name].place
        assert isinstance(place, Tensor)
        return place

    def write(self, path: Path, progress: Progress) -> None:
        stage = f"Writing {self.weights} weights"
        progress(stage, 0, self.bytes)
        with path.open("wb") as file:
            for name, entry in self._entries.items():
                tensors = entry.place.tensors if isinstance(entry.place, Matrix) else [entry.place]
                offsets = [tensor.offset for tensor in tensors]
                for arrays in _pieces(name, entry):
                    for index, array in enumerate(arrays):
                        file.seek(offsets[index])
                        offsets[index] += file.write(np.ascontiguousarray(array).data)
                progress(stage, offsets[-1], self.bytes)

    def _place(self, tensor: Tensor) -> Tensor:
        offset = self.bytes + -self.bytes % WeightWriter.ALIGNMENT
        self.bytes = offset + tensor.nbytes
        return dataclasses.replace(tensor, offset=offset)


def _pieces(name: str, entry: _Entry) -> Iterator[Arrays]:
    place = entry.place
    if isinstance(place, Tensor):
        yield [torch.cat([_finite(name, p) for p in entry.parts]).numpy().astype(place.dtype)]
        return
    scheme = Scheme(place.bits, place.group_size)
    for part in entry.parts:
        for run in part.split(max(1, _WEIGHTS_AT_A_TIME // place.inputs)):
            rows = _finite(name, run)
            is_int4 = scheme.bits == 4
            arrays = (
                nearest_int4(rows, scheme.group_size).arrays()
                if is_int4
                else quantise(rows, scheme)
            )
            if not all(np.isfinite(array).all() for array in arrays if array.dtype == np.float16):
                raise ExportError(
                    f"Tensor {name} has weights too large for {scheme.name}; "
                    "import the head with --weights fp32."
                )
            yield arrays


def _finite(name: str, values: torch.Tensor) -> torch.Tensor:
    values = values.float() if values.is_floating_point() else values
    if not is_finite(values):
        raise not_finite(name)
    return values
