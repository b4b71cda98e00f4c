"""From the rows of one text to its vector."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from edgespec.bundle.embedding_bundle import Pooling, PoolingMode
from edgespec.bundle.encoder.stored import Table
from edgespec.bundle.tensors import Floats

_MODES: dict[PoolingMode, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / math.sqrt(len(rows)),
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
}


class Pooler:
    def __init__(self, pooling: Pooling, tables: Mapping[str, Table]) -> None:
        self._pooling = pooling
        self._dense = [(tables[layer.table][:], layer.tanh) for layer in pooling.dense]

    def __call__(self, rows: Floats, dimensions: int) -> Floats:
        vector = np.concatenate([_MODES[mode](rows) for mode in self._pooling.modes])
        for table, has_tanh in self._dense:
            # Not by BLAS, whose threads would spin against the model's.
            vector = np.einsum("ij,j", table[:, :-1], vector) + table[:, -1]
            vector = np.tanh(vector) if has_tanh else vector
        vector = vector[:dimensions]
        if self._pooling.normalise:
            vector = vector / max(math.sqrt(np.square(vector).sum()), 1e-12)
        return vector.astype(np.float32)
