"""Mistral: no biases, and in its first release a sliding window."""

from typing import Any

from edgespec_export.families.decoder import Decoder


def describe(config: Any) -> Decoder:
    return Decoder(config)
