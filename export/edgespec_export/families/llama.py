"""Llama 1 to 3, and the many models that share its layout, such as SmolLM2."""

from typing import Any

from edgespec_export.families.decoder import Decoder


def describe(config: Any) -> Decoder:
    return Decoder(
        config,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
