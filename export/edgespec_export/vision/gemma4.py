"""Gemma 4: blocks like its decoder's on a picture of a given area. The 12B has no blocks."""

from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from edgespec.bundle.vision import BUDGETS, MOST_TILE_TOKENS, Vision
from edgespec.images.inputs import (
    COLUMN_TABLE,
    COSINES,
    FREQUENCY_TABLE,
    PATCHES,
    POSITIONS,
    ROW_TABLE,
    SINES,
)
from edgespec.tree import MAX_CHUNK_ROWS
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.vision.tensors import TowerTensors
from edgespec_export.vision.tower import Tower, axial_frequencies, unsupported

_PROJECTION = "embed_vision.embedding_projection.weight"
_LAYER_NORM_EPSILON = 1e-5


class Gemma4(Tower):
    processor_class = "Gemma4ImageProcessorPil"
    modules: tuple[str, ...] = ("vision_tower.", "embed_vision.")
    full_layers_are_causal = True

    def _describe(self) -> Vision:
        config, processor, text = self.config.vision_config, self.processor, self.config.text_config
        patch, merge = config.patch_size, config.pooling_kernel_size
        if (processor.patch_size, processor.pooling_kernel_size) != (patch, merge):
            raise unsupported("The image processor has other patches than the encoder")
        is_mutual = text.use_bidirectional_attention == "vision"
        # Rows that see each other must fit one chunk, and the model knows only some budgets.
        fitting = max(tokens for tokens in BUDGETS.values() if tokens <= MAX_CHUNK_ROWS)
        most = int(fitting) if is_mutual else MOST_TILE_TOKENS
        how = self.preprocessing("to_area", patch, merge, most_tokens=most)
        before, after = map(self.spelling, (self.config.boi_token_id, self.config.eoi_token_id))
        token = self.config.image_token_id
        return Vision(how, token, token, before, after, text.pad_token_id, is_mutual=is_mutual)

    def tables(self, tensors: TowerTensors) -> dict[str, torch.Tensor]:
        config = self.config.vision_config
        both = tensors.floats("vision_tower.patch_embedder.position_embedding_table")
        # Its first pairs turn by the column.
        frequencies = axial_frequencies(config, config.head_dim, 100.0).flip(0)
        return self._position_tables(both) | {FREQUENCY_TABLE: frequencies}

    def build(self, encoder: EncoderBuilder, tensors: TowerTensors) -> list[str]:
        b, config = encoder, self.config.vision_config
        width = config.hidden_size
        # The model takes each value v as 2 v - 1.
        ones = torch.ones(3 * config.patch_size**2)
        x = b.affine(b.input(PATCHES, len(ones)), 2 * ones, -ones)
        x = b.linear(x, tensors.floats("vision_tower.patch_embedder.input_proj.weight"))
        x = b.add(x, b.input(POSITIONS, width))
        for name in (COSINES, SINES):
            b.input(name, config.head_dim // 2)
        for index in range(config.num_hidden_layers):
            x = self._block(b, x, tensors, f"vision_tower.encoder.layers.{index}.")
        gain, bias = torch.full([width], width**0.5), None
        if config.standardize:
            scale = tensors.floats("vision_tower.std_scale")
            gain, bias = gain * scale, -tensors.floats("vision_tower.std_bias") * scale
        x = b.affine(b.mean(x, config.pooling_kernel_size**2), gain, bias)
        return [b.linear(b.rms_norm(x, None, config.rms_norm_eps), tensors.floats(_PROJECTION))]

    def original_rows(self, model: Any, picture: Image.Image) -> list[torch.Tensor]:
        how = self.vision.preprocessing
        inputs = self.processor(
            picture,
            max_soft_tokens=BUDGETS["low"],
            patch_size=how.patch,
            pooling_kernel_size=how.merge,
            return_tensors="pt",
        )
        found = model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"])
        return [torch.cat(list(found.pooler_output))]

    def _position_tables(self, both: torch.Tensor) -> dict[str, torch.Tensor]:
        """Only as far as the thinnest picture reaches."""
        how = self.vision.preprocessing
        reach = how.longest_run * how.merge
        if both.shape[1] < reach:
            raise unsupported(f"The encoder has only {both.shape[1]} positions along a side")
        return {COLUMN_TABLE: both[0, :reach], ROW_TABLE: both[1, :reach]}

    def _block(self, b: EncoderBuilder, x: str, tensors: TowerTensors, prefix: str) -> str:
        config = self.config.vision_config
        head, epsilon = config.head_dim, config.rms_norm_eps
        group = config.num_attention_heads // config.num_key_value_heads

        def clip(x: str, name: str) -> str:
            if not config.use_clipped_linears:
                return x
            return b.clip(x, *(tensors.floats(f"{name}_{end}").item() for end in ("min", "max")))

        def linear(x: str, module: str) -> str:
            weight = tensors.floats(f"{prefix}{module}.linear.weight")
            if module.endswith(("k_proj", "v_proj")):
                weight = weight.unflatten(0, (-1, head)).repeat_interleave(group, 0).flatten(0, 1)
            x = b.linear(clip(x, f"{prefix}{module}.input"), weight)
            return clip(x, f"{prefix}{module}.output")

        def norm(x: str, module: str, size: int | None = None) -> str:
            return b.rms_norm(x, tensors.floats(f"{prefix}{module}.weight"), epsilon, size)

        h = norm(x, "input_layernorm")
        q, k = (norm(linear(h, f"self_attn.{n}_proj"), f"self_attn.{n}_norm", head) for n in "qk")
        q, k = (b.rope(each, COSINES, SINES, span=head // 2) for each in (q, k))
        v = b.rms_norm(linear(h, "self_attn.v_proj"), None, epsilon, head)
        h = linear(b.attention(q, k, v, config.num_attention_heads, 1.0), "self_attn.o_proj")
        x = b.add(x, norm(h, "post_attention_layernorm"))
        h = norm(x, "pre_feedforward_layernorm")
        gate = b.activation(linear(h, "mlp.gate_proj"), config.hidden_activation)
        h = linear(b.multiply(gate, linear(h, "mlp.up_proj")), "mlp.down_proj")
        return b.add(x, norm(h, "post_feedforward_layernorm"))


class Gemma4Unified(Gemma4):
    """Each token is one large patch, so Gemma 4's processor cuts it too."""

    modules = ("embed_vision.",)

    def _describe(self) -> Vision:
        vision = super()._describe()
        how = replace(vision.preprocessing, patch=vision.preprocessing.token_side, merge=1)
        return replace(vision, preprocessing=how)

    def tables(self, tensors: TowerTensors) -> dict[str, torch.Tensor]:
        return self._position_tables(tensors.floats("embed_vision.pos_embedding").transpose(0, 1))

    def build(self, encoder: EncoderBuilder, tensors: TowerTensors) -> list[str]:
        def norm(x: str, module: str) -> str:
            return b.layer_norm(
                x, *tensors.with_bias(f"embed_vision.{module}"), _LAYER_NORM_EPSILON
            )

        b, config = encoder, self.config.vision_config
        x = norm(b.input(PATCHES, 3 * self.vision.preprocessing.patch**2), "patch_ln1")
        x = norm(b.linear(x, *tensors.with_bias("embed_vision.patch_dense")), "patch_ln2")
        x = norm(b.add(x, b.input(POSITIONS, config.mm_embed_dim)), "pos_norm")
        return [b.linear(b.rms_norm(x, None, config.rms_norm_eps), tensors.floats(_PROJECTION))]
