"""A MappedEmbed's table. The host reads a step's rows, and gives them to the device as states."""

import dataclasses
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgespec.backends.build_files import BuildFiles
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Input, MappedEmbed
from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile
from edgespec.errors import BackendError

_PLACE_FILE = "table.json"


def with_table_as_input(graph: Graph) -> Graph:
    """What a backend builds."""
    operators = (
        Input(op.output, op.output_width, 0) if isinstance(op, MappedEmbed) else op
        for op in graph.operators
    )
    return dataclasses.replace(graph, operators=tuple(operators))


def without_table(stored: Graph, weights: WeightFile) -> tuple[Graph, int]:
    """That graph, and the bytes of the file that it loads."""
    graph = with_table_as_input(stored)
    return graph, weights.path.stat().st_size - (stored.weight_bytes - graph.weight_bytes)


def write_table_place(graph: Graph, folder: Path) -> None:
    """Into a build, which must run without the graph."""
    for op in graph.operators:
        if isinstance(op, MappedEmbed):
            (folder / _PLACE_FILE).write_bytes(msgspec.json.encode(op.weight))


class MappedTable:
    """Its rows are read, not mapped: those pages would count as this process's memory."""

    def __init__(self, matrix: Matrix, path: Path) -> None:
        self._matrix, self._path = matrix, path
        # Held open, so that replacing the bundle does not change a model that is running.
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)

    @staticmethod
    def of(files: BuildFiles, weights: Path) -> "MappedTable | None":
        if _PLACE_FILE not in files.by_name:
            return None
        return MappedTable(msgspec.json.decode(files.read(_PLACE_FILE), type=Matrix), weights)

    def rows(self, tokens: Sequence[int]) -> Floats:
        if min(tokens) < 0 or max(tokens) >= self._matrix.outputs:
            raise ValueError("a token id is outside the vocabulary")
        return self._matrix.dequantise(*(self._read(each, tokens) for each in self._matrix.tensors))

    def _read(self, tensor: Tensor, tokens: Sequence[int]) -> NDArray[Any]:
        rows = np.empty((len(tokens), tensor.shape[1]), tensor.dtype)
        for row, token in zip(rows, tokens, strict=True):
            if os.preadv(self._file, [row.data], tensor.offset + token * row.nbytes) != row.nbytes:
                raise BackendError(f"{self._path} has been cut short; copy the bundle again.")
        return rows
