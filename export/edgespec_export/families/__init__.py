"""A family maps a config and tensor names onto the bundle's operators."""

from collections.abc import Callable
from typing import Any

from edgespec_export.families import deco, granite, llama, mistral, mixtral, qwen2, qwen3
from edgespec_export.families.decoder import Decoder

FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "deco": deco.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe_mixture,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3.describe_mixture,
}
