"""A GGUF file's tensors, under transformers' names and in its row order."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgespec_export.heads.signs import MTP_PREFIX
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.gguf import blocks
from edgespec_export.sources.gguf.conversions import Conversions
from edgespec_export.sources.gguf.file import Header, StoredTensor
from edgespec_export.sources.gguf.names import group_by_name
from edgespec_export.sources.quantised import Quantised


class GgufSource(WeightSource):
    def __init__(
        self, header: Header, paths: Sequence[Path], config: Mapping[str, Any], mtp: bool = False
    ) -> None:
        """Of the model, or else of its `mtp` head."""
        # Copy-on-write, since torch has no tensors that are read-only.
        self._files = [np.memmap(path, mode="c") for path in paths]
        named = group_by_name(header, config).items()
        self._tensors = {
            name: pieces for name, pieces in named if name.startswith(MTP_PREFIX) == mtp
        }
        self._conversions = Conversions(config)
        self.shapes = {name: _joined_shape(pieces) for name, pieces in self._tensors.items()}
        self.stored_bytes = sum(tensor.nbytes for tensor in header.tensors.values())

    def floats(self, name: str) -> torch.Tensor:
        pieces = [
            blocks.dequantise(self._bytes(tensor), tensor.kind) for tensor in self._tensors[name]
        ]
        return self._conversions.floats(
            name, pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        )

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        (table,) = self._tensors[name]
        return blocks.dequantise(self._bytes(table.rows(start, stop)), table.kind)

    def quantisation(self, name: str) -> str | None:
        kinds = [t.kind.name for t in self._tensors[name] if t.kind not in blocks.FLOAT_KINDS]
        return ", ".join(dict.fromkeys(kinds)) or None

    def quantised(self, name: str) -> Quantised | None:
        pieces = self._tensors[name]
        if len({tensor.kind for tensor in pieces}) > 1 or not self._conversions.keeps_groups(name):
            return None
        data = [self._bytes(tensor) for tensor in pieces]
        joined = data[0] if len(data) == 1 else np.concatenate(data, axis=1)
        integers = blocks.integers(joined, pieces[0].kind)
        return integers and self._conversions.integers(name, integers)

    def _bytes(self, tensor: StoredTensor) -> blocks.Bytes:
        data = self._files[tensor.file][tensor.offset : tensor.offset + tensor.nbytes]
        return np.asarray(data).reshape(*tensor.shape[:-1], -1)


def _joined_shape(pieces: Sequence[StoredTensor]) -> tuple[int, ...]:
    shape = pieces[0].shape
    return shape if len(pieces) == 1 else (shape[0], len(pieces) * shape[1], shape[2])
