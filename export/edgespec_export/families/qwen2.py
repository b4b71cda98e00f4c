"""Qwen2 and Qwen2.5: queries, keys and values have a bias."""

from typing import Any

from edgespec_export.families.decoder import DenseDecoder


def describe(config: Any) -> DenseDecoder:
    return DenseDecoder(config, qkv_bias=True)
