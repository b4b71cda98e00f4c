"""DECO's config.json, which has Megatron's names, on top of what another model's template left."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgespec.bundle.ops import MAX_EXPERTS
from edgespec_export.refusals import refusal, require_count, require_factor

#: For transformers' name of a field, DECO's own, which wins over it.
SPELLINGS = {
    "num_hidden_layers": "num_layers",
    "intermediate_size": "ffn_hidden_size",
    "num_key_value_heads": "num_query_groups",
    "rms_norm_eps": "norm_epsilon",
    "head_dim": "kv_channels",
}
_MUST_BE_SET = "a DECO checkpoint must set it"
_CHOICES: dict[str, tuple[object, ...]] = {
    "use_blockffn": (True,),
    "use_mup": (False,),
    "router_act_func": ("relu",),
    "router_norm_type": ("simple", "rms", "null"),
    "router_norm_fixed": (False, True),
    "router_norm_scalar": (False, True),
    "expert_not_gated": (True, False),
    "expert_act_func": ("norm_silu", "silu", "norm_silu_nomean", "norm_silu_norms"),
    "expert_act_norm_type": ("normal",),
    "moe_router_enable_expert_bias": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
}
# No tensor shows these, so a guess could not be checked.
_REQUIRED = ("use_mup", "router_act_func", "router_norm_type", "expert_act_func")
# These matter only with settings that are refused.
_LEFTOVERS = (
    "moe_expert_bias_apply_method",
    "router_type",
    "moe_router_topk",
    "moe_router_topp",
    "moe_router_pre_softmax",
    "moe_router_score_function",
    "moe_router_topk_scaling_factor",
    "scale_emb",
    "scale_depth",
    "dim_model_base",
    "mup_denominator",
    "mup_emb_scale",
    "mup_depth_scale",
    "mup_base_hidden_size",
    "architectures",
)


@dataclass(frozen=True)
class DecoSettings:
    experts: int
    width: int
    #: 0 without a shared expert.
    shared_width: int
    sparse_layers: tuple[int, ...]
    normalises_gates: bool
    #: The length of the tensor of gate scales, or 0 if all are `fixed_scale`.
    stored_scales: int
    fixed_scale: float
    #: The converter stores gate scales even where training did not use them.
    has_unused_scales: bool
    is_gated: bool
    subtracts_mean: bool
    normalises_activations: bool


def is_deco(fields: Mapping[str, Any]) -> bool:
    """Its `model_type` is whatever the template had."""
    return not fields.keys().isdisjoint(["use_blockffn", "router_act_func", "norm_after_router"])


def translate(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, DecoSettings]]:
    """The fields of the Llama around the experts, and the experts' own settings."""
    fields = {name: value for name, value in given.items() if name not in _LEFTOVERS}
    for name in ("ffn_type", "norm_after_router"):
        if name in fields and "use_blockffn" not in fields:
            raise refusal(name, fields[name], "the original BlockFFN of 2025 is not implemented")
    for name in _REQUIRED if is_deco(fields) else ["use_blockffn"]:
        if name not in fields:
            raise refusal(name, None, _MUST_BE_SET)
    chosen = {name: fields.pop(name, choices[0]) for name, choices in _CHOICES.items()}
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise refusal(name, value)
    for usual, own in SPELLINGS.items():
        if (value := fields.pop(own, None)) is not None:
            fields[usual] = _small_number(own, value) if "eps" in own else require_count(own, value)

    experts = require_count("num_experts", fields.pop("num_experts", None), MAX_EXPERTS)
    shared = fields.pop("moe_shared_expert_intermediate_size", None)
    scale = fields.pop("router_norm_init_var", None)
    if chosen["router_norm_fixed"]:
        require_factor("router_norm_init_var", scale)
    kind, activation = chosen["router_norm_type"], chosen["expert_act_func"]
    for name in ("router_norm_fixed", "router_norm_scalar"):
        if chosen[name] and kind == "rms":
            raise refusal(name, True, 'it is not implemented with a router_norm_type of "rms"')
    is_stored = kind != "null" and not chosen["router_norm_fixed"]
    settings = DecoSettings(
        experts=experts,
        width=require_count("moe_ffn_hidden_size", fields.pop("moe_ffn_hidden_size", None)),
        shared_width=require_count("moe_shared_expert_intermediate_size", shared) if shared else 0,
        sparse_layers=_sparse_layers(
            fields.pop("moe_layer_freq", None),
            require_count("num_layers", fields.get("num_hidden_layers")),
        ),
        normalises_gates=kind == "rms",
        stored_scales=is_stored * (1 if chosen["router_norm_scalar"] else experts),
        fixed_scale=float(scale) if chosen["router_norm_fixed"] and kind != "null" else 1.0,
        has_unused_scales=kind == "null",
        is_gated=not chosen["expert_not_gated"],
        subtracts_mean=activation in ("norm_silu", "norm_silu_norms"),
        normalises_activations=activation in ("norm_silu", "norm_silu_nomean"),
    )
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    return defaults | fields | {"model_type": "llama"}, {"deco": settings}


def _small_number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1:
        raise refusal(name, value, "it must be a small number above 0")
    return float(value)


def _sparse_layers(flags: Any, layers: int) -> tuple[int, ...]:
    if not isinstance(flags, list) or len(flags) != layers or any(f not in (0, 1) for f in flags):
        reason = f"it must list a 0 or a 1 for each of the {layers} layers of num_layers"
        raise refusal("moe_layer_freq", flags, reason)
    return tuple(layer for layer, flag in enumerate(flags) if flag)
