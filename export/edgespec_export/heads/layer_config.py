"""The sizes of a head's layers, and its own RoPE."""

from dataclasses import dataclass
from typing import Any

import torch

from edgespec_export.blocks.heads import Heads, heads_of
from edgespec_export.blocks.rope import rope
from edgespec_export.builder import Builder
from edgespec_export.config import parse_config
from edgespec_export.heads.settings import Settings
from edgespec_export.parts import Size
from edgespec_export.refusals import Spelling, refusal

#: What a trainer uses if it ignores the config.
USUAL_ROPE_BASE = 10_000.0

_QWEN3_HEAD_DIM = 128
_FIELDS = (
    *("hidden_size", "intermediate_size", "rms_norm_eps", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"),
    # These are refused unless they change nothing.
    *("hidden_act", "partial_rotary_factor", "rope_interleaved", "attn_logit_softcapping"),
    *("attention_multiplier", "residual_multiplier", "embedding_multiplier", "no_rope_layers"),
)


@dataclass(frozen=True)
class LayerConfig:
    hidden: Size
    mlp: Size
    heads: Heads
    epsilon: float
    rope_base: float
    frequencies: torch.Tensor
    score_scale: float
    #: For each layer, its sliding window, or 0.
    windows: tuple[int, ...]


def layer_config(settings: Settings, rope_base: float | None = None) -> LayerConfig:
    config = _parsed(settings)
    config.standardize_rope_params()
    if rope_base is not None:
        config.rope_parameters["rope_theta"] = rope_base
    # A model's builder, since a head has the same variants of RoPE.
    model = Builder(config, 0, None, "", Spelling({}))
    heads, positions = heads_of(model), rope(model)
    return LayerConfig(
        model.hidden,
        model.size("intermediate_size"),
        heads,
        float(config.rms_norm_eps),
        float(config.rope_parameters["rope_theta"]),
        torch.from_numpy(model.blueprint.recipes[positions.frequencies.name]),
        heads.dim**-0.5 * positions.score_factor,
        _windows(settings),
    )


def _parsed(settings: Settings) -> Any:
    """As Qwen3's, whose heads may have any size."""
    given, heads = settings.layer, settings.count("num_attention_heads")
    is_qwen3 = given.get("model_type") == "qwen3"
    usual_dim = _QWEN3_HEAD_DIM if is_qwen3 else settings.count("hidden_size") // heads
    fields = {name: given[name] for name in _FIELDS if given.get(name) is not None} | {
        "model_type": "qwen3",
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("num_key_value_heads", heads),
        "head_dim": settings.count("head_dim", usual_dim),
    }
    return parse_config(fields)[1]


def _windows(settings: Settings) -> tuple[int, ...]:
    count = settings.count("num_hidden_layers", 1, most=64)
    # A config that was copied from the target may list all of the target's layers.
    types = settings.get("layer_types") or ["full_attention"] * count
    if not isinstance(types, list) or len(types) < count:
        raise refusal("layer_types", types, f"it must list {count} layers")
    if any(kind not in ("full_attention", "sliding_attention") for kind in types[:count]):
        raise refusal("layer_types", types)
    return tuple(
        settings.count("sliding_window", most=2**31 - 1) if kind == "sliding_attention" else 0
        for kind in types[:count]
    )
