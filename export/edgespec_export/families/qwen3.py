"""Dense Qwen3: each head's queries and keys are normalised before RoPE."""

from typing import Any

from edgespec_export.families.decoder import DenseDecoder


def describe(config: Any) -> DenseDecoder:
    bias = config.attention_bias
    return DenseDecoder(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
