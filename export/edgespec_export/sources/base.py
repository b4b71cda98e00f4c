"""What the exporter needs of a checkpoint's weights, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch

from edgespec_export.sources.quantised import InputMap, Quantised

# Pages that were read stay in memory until their tensor is let go.
_READ_BYTES = 1 << 28


class WeightSource(ABC):
    #: Every tensor, under transformers' names and in its row order, as the float model has it.
    shapes: Mapping[str, tuple[int, ...]]
    #: What the tensors take as they are stored.
    stored_bytes: int
    #: Tensors that change nothing, and that the model therefore need not use.
    spare: frozenset[str] = frozenset()
    _table: tuple[str, torch.Tensor] | None = None
    _bytes_read = 0

    @abstractmethod
    def floats(self, name: str) -> torch.Tensor:
        """In any float type."""

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Of a table that is too large to be held as float32."""
        if not self._table or self._table[0] != name or self._bytes_read > _READ_BYTES:
            self._table, self._bytes_read = (name, self.floats(name)), 0
        rows = self._table[1][start:stop]
        self._bytes_read += rows.nbytes
        return rows

    def quantisation(self, name: str) -> str | None:
        """What its format is called, such as Q4_K. None if it is stored as floats."""
        return None

    def quantised(self, name: str) -> Quantised | None:
        """The stored integers, if each weight is linear in one."""
        return None

    def input_map(self, name: str) -> InputMap:
        """What the integers expect to have been done to their inputs."""
        return InputMap()

    @property
    def is_quantised(self) -> bool:
        return any(map(self.quantisation, self.shapes))
