"""A vision tower's tensors, whichever version of transformers saved them."""

import re
from collections.abc import Mapping

import torch

from edgespec.errors import ExportError
from edgespec_export.sources.floats import FLOAT_TYPES

TEXT_ONLY = "export with --text-only to do without images"


def own_name(name: str) -> str:
    needless = r"^model\.|(?<=vision_tower\.)vision_model\.|multimodal_embedder\."
    return re.sub(needless, "", name).replace("vision_embedder.", "embed_vision.")


class TowerTensors:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._stored_as = {own_name(name): name for name in tensors}
        self.shapes = {own: tuple(tensors[name].shape) for own, name in self._stored_as.items()}

    def floats(self, name: str) -> torch.Tensor:
        if name not in self._stored_as:
            raise ExportError(
                f"The checkpoint has no tensor {name}, which its vision encoder needs, or has it "
                f"only quantised; download it again, or {TEXT_ONLY}."
            )
        tensor = self._tensors[self._stored_as[name]]
        if tensor.dtype not in FLOAT_TYPES:
            raise ExportError(
                f"Tensor {name} of the vision encoder is quantised; export the model's float "
                f"checkpoint, or {TEXT_ONLY}."
            )
        return tensor.float()

    def shaped(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.floats(name)
        if tensor.shape != shape:
            raise ExportError(
                f"Tensor {name} has the shape {list(tensor.shape)}, but config.json "
                f"(vision_config) calls for {list(shape)}; correct config.json, or {TEXT_ONLY}."
            )
        return tensor

    def with_bias(self, module: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self.floats(f"{module}.weight"), self.floats(f"{module}.bias")
