"""Qwen2 and Qwen2.5: queries, keys and values have a bias."""

from typing import Any

from edgespec_export.families.decoder import Decoder


def describe(config: Any) -> Decoder:
    return Decoder(config, qkv_bias=True)
