"""The encoder in a bundle's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgespec.bundle.encoder.graph import EncoderGraph, Values
from edgespec.bundle.manifest import ENCODER_GRAPH_FILE, ENCODER_WEIGHTS_FILE
from edgespec.bundle.reader import CheckedFolder
from edgespec.bundle.tensors import Floats, WeightFile
from edgespec.errors import first_line


@dataclass(frozen=True)
class StoredEncoder:
    graph: EncoderGraph
    weights: WeightFile

    @staticmethod
    def at(folder: Path) -> "StoredEncoder":
        """Raises ValueError or OSError."""
        weights = folder / ENCODER_WEIGHTS_FILE
        text = (folder / ENCODER_GRAPH_FILE).read_bytes()
        graph = EncoderGraph.from_json(text, weights.stat().st_size)
        return StoredEncoder(graph, WeightFile(weights))

    @staticmethod
    def of(bundle: CheckedFolder[Any]) -> "StoredEncoder":
        try:
            return StoredEncoder.at(bundle.path)
        except (OSError, ValueError) as error:
            raise bundle.damaged(ENCODER_GRAPH_FILE, first_line(error)) from error

    def table(self, name: str) -> "Table":
        return Table(self, name)

    def known_values(self) -> tuple[Values, Values]:
        """The inputs and the outputs, as a batch of one sequence."""
        known, read = self.graph.known, self.weights.read
        return (
            {name: read(tensor)[None] for name, tensor in known.inputs.items()},
            {name: read(tensor)[None] for name, tensor in known.outputs.items()},
        )


class Table:
    """Held in memory as it is stored, so that the bundle may be replaced while it is in use."""

    def __init__(self, encoder: StoredEncoder, name: str) -> None:
        matrix, read = encoder.graph.tables[name], encoder.weights.read
        self.rows, self.width = matrix.outputs, matrix.inputs
        self._values = read(matrix.values).reshape(self.rows, matrix.groups, -1)
        self._scales = None if matrix.scales is None else read(matrix.scales).astype(np.float32)

    def __getitem__(self, rows: ArrayLike | slice) -> Floats:
        """Indexed as NumPy would index its first axis."""
        index = rows if isinstance(rows, slice) else np.asarray(rows)
        groups = self._values[index].astype(np.float32)
        if self._scales is not None:
            groups *= self._scales[index][..., None]
        return groups.reshape(*groups.shape[:-2], -1)[..., : self.width]
