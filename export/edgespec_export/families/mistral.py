"""Mistral: no biases, and in its first release a sliding window."""

from typing import Any

from edgespec_export.families.decoder import DenseDecoder


def describe(config: Any) -> DenseDecoder:
    return DenseDecoder(config)
