"""What the exporter needs of a checkpoint's weights, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch


class WeightSource(ABC):
    #: Every tensor, under transformers' names and in its row order, as the float model has it.
    shapes: Mapping[str, tuple[int, ...]]

    @abstractmethod
    def floats(self, name: str) -> torch.Tensor:
        """In any float type."""
