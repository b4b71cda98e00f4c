"""A family maps a config and tensor names onto the bundle's operators."""

from collections.abc import Callable
from typing import Any

from edgespec_export.families import llama, mistral, qwen2, qwen3
from edgespec_export.families.decoder import DenseDecoder

FAMILIES: dict[str, Callable[[Any], DenseDecoder]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}
