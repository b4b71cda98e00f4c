"""A checkpoint that is not quantised."""

from collections.abc import Mapping

import torch

from edgespec.errors import ExportError
from edgespec_export.sources.base import WeightSource

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class FloatSource(WeightSource):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype not in FLOAT_TYPES:
                raise ExportError(
                    f"Tensor {name} is of type {tensor.dtype}, so it is already quantised, in a "
                    "way that config.json does not state; export the model's float checkpoint."
                )
        self.tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.stored_bytes = sum(tensor.nbytes for tensor in tensors.values())

    def floats(self, name: str) -> torch.Tensor:
        return self.tensors[name]
