"""SmolVLM and Idefics3: SigLIP on each tile, and one matrix on each block of patches."""

from typing import Any

import torch
from PIL import Image

from edgespec.bundle.vision import Vision
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.vision.siglip import siglip, siglip_tables
from edgespec_export.vision.tensors import TowerTensors
from edgespec_export.vision.tower import Tower, unsupported

_BORDER = "<fake_token_around_image>"


class Idefics3(Tower):
    processor_class = "Idefics3ImageProcessorPil"
    modules = ("vision_model.", "connector.")

    def _describe(self) -> Vision:
        config, processor = self.config.vision_config, self.processor
        side = processor.max_image_size["longest_edge"]
        if side != config.image_size:
            raise unsupported(
                f"The image processor cuts tiles of {side} pixels for an encoder of "
                f"{config.image_size}"
            )
        how = self.preprocessing(
            "tiles",
            config.patch_size,
            self.config.scale_factor,
            side=side,
            longest_side=processor.size["longest_edge"],
            splits=bool(processor.do_image_splitting),
        )
        token = self.config.image_token_id
        return Vision(how, token, token, _BORDER, _BORDER, token)

    def tables(self, tensors: TowerTensors) -> dict[str, torch.Tensor]:
        return siglip_tables(tensors, "vision_model.", self.config.vision_config)

    def build(self, encoder: EncoderBuilder, tensors: TowerTensors) -> list[str]:
        x = siglip(encoder, tensors, "vision_model.", self.config.vision_config)
        x = encoder.join(x, self.config.scale_factor**2)
        return [encoder.linear(x, tensors.floats("connector.modality_projection.proj.weight"))]

    def original_rows(self, model: Any, picture: Image.Image) -> list[torch.Tensor]:
        inputs = self.processor(picture, do_image_splitting=False, return_tensors="pt")
        return [model.get_image_features(inputs["pixel_values"]).pooler_output[0]]
