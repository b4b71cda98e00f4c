"""Gemma 3: SigLIP on one square, and the mean of each block of patches."""

import math
from typing import Any

import torch
from PIL import Image

from edgespec.bundle.vision import Vision
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.vision.siglip import siglip, siglip_tables
from edgespec_export.vision.tensors import TowerTensors
from edgespec_export.vision.tower import Tower, unsupported


class Gemma3(Tower):
    processor_class = "Gemma3ImageProcessorPil"
    modules = ("vision_tower.", "multi_modal_projector.")

    def _describe(self) -> Vision:
        config, size = self.config, self.processor.size
        side, patch = config.vision_config.image_size, config.vision_config.patch_size
        self.require(do_pan_and_scan=False)
        if (size["height"], size["width"]) != (side, side):
            raise unsupported("The image processor has another size than the encoder")
        merge = side // patch // math.isqrt(config.mm_tokens_per_image)
        how = self.preprocessing("square", patch, merge, side=side)
        before, after = map(self.spelling, (config.boi_token_index, config.eoi_token_index))
        token = config.image_token_index
        return Vision(
            how,
            config.boi_token_index,
            token,
            f"\n\n{before}",
            f"{after}\n\n",
            token,
            is_mutual=True,
        )

    def tables(self, tensors: TowerTensors) -> dict[str, torch.Tensor]:
        return siglip_tables(tensors, "vision_tower.", self.config.vision_config)

    def build(self, encoder: EncoderBuilder, tensors: TowerTensors) -> list[str]:
        config, prefix = self.config.vision_config, "multi_modal_projector."
        x = siglip(encoder, tensors, "vision_tower.", config)
        x = encoder.mean(x, self.vision.preprocessing.merge**2)
        gain = 1 + tensors.floats(f"{prefix}mm_soft_emb_norm.weight")
        x = encoder.rms_norm(x, gain, config.layer_norm_eps)
        return [encoder.linear(x, tensors.floats(f"{prefix}mm_input_projection_weight").T)]

    def original_rows(self, model: Any, picture: Image.Image) -> list[torch.Tensor]:
        inputs = self.processor(picture, return_tensors="pt")
        return [model.get_image_features(inputs["pixel_values"]).pooler_output[0]]
