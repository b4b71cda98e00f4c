"""RoPE's angle per position, for each pair of a head's dimensions."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from edgespec.bundle.tensors import Floats, Tensor
from edgespec_export.blocks.heads import heads_of
from edgespec_export.builder import Builder
from edgespec_export.refusals import refusal

_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_FIELD = "rope_scaling (rope_parameters)"


def rope(model: Builder) -> Tensor:
    frequencies = rope_frequencies(model.config.rope_parameters, heads_of(model).dim)
    return model.constant("rope.frequencies", frequencies)


def rope_frequencies(parameters: Mapping[str, Any], head_dim: int) -> Floats:
    kind = parameters.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in _PARAMETERS:
        raise refusal(f"{_FIELD}.rope_type", kind, f"only {', '.join(_PARAMETERS)} are implemented")
    needed = ("rope_theta", *_PARAMETERS[kind])
    for name in needed:
        if not isinstance(parameters.get(name), int | float) or not parameters[name] > 0:
            raise refusal(f"{_FIELD}.{name}", parameters.get(name), "it must be a number above 0")
    for name, value in parameters.items():
        neutral = value is None or (name == "partial_rotary_factor" and value == 1)
        if name not in (*needed, "rope_type", "type") and not neutral:
            raise refusal(f"{_FIELD}.{name}", value)

    # In float32, as in training: at position 100,000 the last bit of a frequency shows.
    frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if kind == "linear":
        frequencies = frequencies / parameters["factor"]
    elif kind == "llama3":
        # Fast pairs stay, slow ones are slowed by the factor, and those between are blended.
        turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / parameters["factor"]
    result: Floats = frequencies.numpy()
    return result
