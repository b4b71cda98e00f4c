"""Qwen3-VL, Cosmos-Reason2 and Qwen3.5: one encoder over a whole picture, with RoPE in 2D."""

from typing import Any

import torch
from PIL import Image

from edgespec.bundle.vision import BUDGETS, MOST_TILE_TOKENS, Vision
from edgespec.images.inputs import COSINES, FREQUENCY_TABLE, GRID_TABLE, PATCHES, POSITIONS, SINES
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.vision.tensors import TowerTensors
from edgespec_export.vision.tower import Tower, axial_frequencies, unsupported

_EPSILON = 1e-6


class Qwen3Vl(Tower):
    processor_class = "Qwen2VLImageProcessorPil"
    modules = ("visual.",)
    usual_sections = (24, 20, 20)

    def _describe(self) -> Vision:
        config, processor = self.config.vision_config, self.processor
        patch, merge = config.patch_size, config.spatial_merge_size
        if (processor.patch_size, processor.merge_size) != (patch, merge):
            raise unsupported("The image processor has other patches than the encoder")
        least, most = (
            max(1, min(processor.size[edge] // (patch * merge) ** 2, MOST_TILE_TOKENS))
            for edge in ("shortest_edge", "longest_edge")
        )
        how = self.preprocessing("within_area", patch, merge, least_tokens=least, most_tokens=most)
        token = self.config.image_token_id
        return Vision(how, token, token, "", "", token, rope_axes=self._rope_axes())

    @property
    def deep_layers(self) -> int:
        return len(self._taps)

    def tables(self, tensors: TowerTensors) -> dict[str, torch.Tensor]:
        config = self.config.vision_config
        side = int(config.num_position_embeddings**0.5)
        return {
            GRID_TABLE: tensors.shaped("visual.pos_embed.weight", side**2, config.hidden_size),
            FREQUENCY_TABLE: axial_frequencies(config, config.hidden_size // config.num_heads, 1e4),
        }

    def build(self, encoder: EncoderBuilder, tensors: TowerTensors) -> list[str]:
        b, config = encoder, self.config.vision_config
        width, patch = config.hidden_size, config.patch_size
        shape = width, 3, config.temporal_patch_size, patch, patch
        # A picture is a film whose frames are all the same.
        weight = tensors.shaped("visual.patch_embed.proj.weight", *shape).sum(2).permute(0, 2, 3, 1)
        bias = tensors.floats("visual.patch_embed.proj.bias")
        x = b.linear(b.input(PATCHES, 3 * patch**2), weight.flatten(1), bias)
        x, deep = b.add(x, b.input(POSITIONS, width)), {}
        for name in (COSINES, SINES):
            b.input(name, width // config.num_heads // 2)
        for index in range(config.depth):
            x = self._block(b, x, tensors, f"visual.blocks.{index}.")
            if index in self._taps:
                prefix = f"visual.deepstack_merger_list.{self._taps.index(index)}."
                deep[index] = self._merger(b, x, tensors, prefix, joins_first=True)
        return [self._merger(b, x, tensors, "visual.merger.", joins_first=False), *deep.values()]

    def original_rows(self, model: Any, picture: Image.Image) -> list[torch.Tensor]:
        how = self.vision.preprocessing
        most = max(how.least_tokens, min(BUDGETS["low"], how.most_tokens))
        areas = {"shortest_edge": how.least_tokens, "longest_edge": most}
        size = {edge: tokens * how.token_side**2 for edge, tokens in areas.items()}
        inputs = self.processor(picture, size=size, return_tensors="pt")
        found = model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]

    @property
    def _taps(self) -> list[int]:
        return list(self.config.vision_config.deepstack_visual_indexes)

    def _rope_axes(self) -> list[int]:
        text = self.config.text_config
        sections = text.rope_parameters.get("mrope_section", self.usual_sections)
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(text.head_dim // 2)]

    def _block(self, b: EncoderBuilder, x: str, tensors: TowerTensors, prefix: str) -> str:
        def linear(x: str, module: str) -> str:
            return b.linear(x, *tensors.with_bias(prefix + module))

        config = self.config.vision_config
        h = b.layer_norm(x, *tensors.with_bias(f"{prefix}norm1"), _EPSILON)
        weights, biases = (fused.chunk(3) for fused in tensors.with_bias(f"{prefix}attn.qkv"))
        q, k, v = (b.linear(h, *pair) for pair in zip(weights, biases, strict=True))
        q, k = (b.rope(each, COSINES, SINES) for each in (q, k))
        x = b.add(x, linear(b.attention(q, k, v, config.num_heads), "attn.proj"))
        h = b.layer_norm(x, *tensors.with_bias(f"{prefix}norm2"), _EPSILON)
        h = b.activation(linear(h, "mlp.linear_fc1"), config.hidden_act)
        return b.add(x, linear(h, "mlp.linear_fc2"))

    def _merger(
        self, b: EncoderBuilder, x: str, tensors: TowerTensors, prefix: str, *, joins_first: bool
    ) -> str:
        count, norm = self.vision.preprocessing.merge**2, tensors.with_bias(f"{prefix}norm")
        if joins_first:
            x = b.layer_norm(b.join(x, count), *norm, _EPSILON)
        else:
            x = b.join(b.layer_norm(x, *norm, _EPSILON), count)
        x = b.activation(b.linear(x, *tensors.with_bias(f"{prefix}linear_fc1")), "gelu")
        return b.linear(x, *tensors.with_bias(f"{prefix}linear_fc2"))


class Qwen35(Qwen3Vl):
    usual_sections = (11, 11, 10)

    @property
    def _taps(self) -> list[int]:
        return []
