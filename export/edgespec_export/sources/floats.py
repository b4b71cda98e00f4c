"""A checkpoint that is not quantised."""

from collections.abc import Mapping

import torch

from edgespec_export.sources.base import WeightSource


class FloatSource(WeightSource):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def floats(self, name: str) -> torch.Tensor:
        return self.tensors[name]
