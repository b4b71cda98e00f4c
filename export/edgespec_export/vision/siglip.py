"""SigLIP, the encoder of SmolVLM, Idefics3 and Gemma 3."""

from typing import Any

import torch

from edgespec.images.inputs import GRID_TABLE, PATCHES, POSITIONS
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.vision.tensors import TowerTensors


def siglip_tables(tensors: TowerTensors, prefix: str, config: Any) -> dict[str, torch.Tensor]:
    shape = (config.image_size // config.patch_size) ** 2, config.hidden_size
    return {GRID_TABLE: tensors.shaped(f"{prefix}embeddings.position_embedding.weight", *shape)}


def siglip(b: EncoderBuilder, tensors: TowerTensors, prefix: str, config: Any) -> str:
    width, patch, epsilon = config.hidden_size, config.patch_size, config.layer_norm_eps
    module = f"{prefix}embeddings.patch_embedding"
    weight = tensors.shaped(f"{module}.weight", width, 3, patch, patch).permute(0, 2, 3, 1)
    x = b.linear(
        b.input(PATCHES, 3 * patch**2), weight.flatten(1), tensors.floats(f"{module}.bias")
    )
    x = b.add(x, b.input(POSITIONS, width))
    for index in range(config.num_hidden_layers):
        x = _layer(b, x, tensors, f"{prefix}encoder.layers.{index}.", config)
    return b.layer_norm(x, *tensors.with_bias(f"{prefix}post_layernorm"), epsilon)


def _layer(b: EncoderBuilder, x: str, tensors: TowerTensors, prefix: str, config: Any) -> str:
    def linear(x: str, module: str) -> str:
        return b.linear(x, *tensors.with_bias(prefix + module))

    h = b.layer_norm(x, *tensors.with_bias(f"{prefix}layer_norm1"), config.layer_norm_eps)
    q, k, v = (linear(h, f"self_attn.{name}_proj") for name in "qkv")
    x = b.add(x, linear(b.attention(q, k, v, config.num_attention_heads), "self_attn.out_proj"))
    h = b.layer_norm(x, *tensors.with_bias(f"{prefix}layer_norm2"), config.layer_norm_eps)
    return b.add(x, linear(b.activation(linear(h, "mlp.fc1"), config.hidden_act), "mlp.fc2"))
