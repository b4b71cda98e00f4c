"""For each of llama.cpp's architectures, the fields of config.json that not all have."""

from collections.abc import Callable, Sequence

from edgespec_export.sources.gguf.rope import plain_rope, rope_fields, trained_context
from edgespec_export.sources.gguf.settings import Fields, Settings

_SLIDING, _FULL = "sliding_attention", "full_attention"
_KV_HEADS, _WIDTH = "attention.head_count_kv", "feed_forward_length"
_PATTERN = "attention.sliding_window_pattern"
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_GEMMA3_27B_LAYERS = 62
# A frequency that is divided by more than this does not turn.
_STILL = 1e29


def _plain(name: str) -> Callable[[Settings, Fields], Fields]:
    return lambda settings, common: {"model_type": name}


def _experts(settings: Settings, count_field: str) -> Fields:
    count = settings.get("expert_count", int, 0)
    used = settings.get("expert_used_count", int) if count else 0
    return {count_field: count, "num_experts_per_tok": used} if count else {}


def _llama(settings: Settings, common: Fields) -> Fields:
    """Mistral and Mixtral are stored as one too."""
    experts = _experts(settings, "num_local_experts")
    return experts | {"model_type": "mixtral" if experts else "llama"}


def _qwen3_moe(settings: Settings, common: Fields) -> Fields:
    return _experts(settings, "num_experts") | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": settings.get("expert_feed_forward_length", int),
        "mlp_only_layers": [i for i in settings.layers() if settings.has(i, "ffn_up.weight")],
        # The file does not say, and llama.cpp always does it.
        "norm_topk_prob": True,
    }


def _granite(settings: Settings, common: Fields) -> Fields:
    """Granite 4.0 without Mamba layers is stored as one too."""
    # For Granite, this is what switches RoPE on.
    settings.require("rope.scaling.finetuned", True)
    scale = settings.get("attention.scale", float, 0) or max(common["head_dim"], 1) ** -0.5
    found = {name: settings.get(key, float, 1.0) for name, key in _MULTIPLIERS.items()}
    return found | {"model_type": "granite", "attention_multiplier": scale}


def _granite_moe(settings: Settings, common: Fields) -> Fields:
    experts = _experts(settings, "num_local_experts")
    return _granite(settings, common) | experts | {"model_type": "granitemoe"}


def _smollm3(settings: Settings, common: Fields) -> Fields:
    # Older files have no pattern. Then every fourth layer is without, as by default.
    pattern = settings.get("attention.rope_pattern", list, [])
    return {"model_type": "smollm3", "no_rope_layers": [int(bool(t)) for t in pattern] or None}


def _phi3(settings: Settings, common: Fields) -> Fields:
    rope = rope_fields(settings, common["head_dim"], may_be_partial=True)
    return trained_context(settings) | {"model_type": "phi3", "rope_parameters": rope}


def _gemma(settings: Settings, common: Fields, full_rope: Fields) -> Fields:
    if settings.is_list(_PATTERN):
        slides = settings.per_layer(_PATTERN, bool)
    else:
        period = max(settings.get(_PATTERN, int, 6), 1) if common["sliding_window"] else 1
        slides = [(layer + 1) % period != 0 for layer in settings.layers()]
    sliding_rope = plain_rope(settings, "rope.freq_base_swa")
    return {
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "sliding_window": common["sliding_window"] or common["max_position_embeddings"],
        "rope_parameters": {_SLIDING: sliding_rope, _FULL: full_rope},
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0) or None,
    }


def _gemma3(settings: Settings, common: Fields) -> Fields:
    # The file does not have it, so llama.cpp too knows the one exception by its depth.
    is_27b = common["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    width = common["hidden_size"] // max(common["num_attention_heads"], 1)
    return _gemma(settings, common, rope_fields(settings, common["head_dim"])) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": width if is_27b else common["head_dim"],
    }


def _gemma4(settings: Settings, common: Fields) -> Fields:
    get, layers = settings.get, settings.layers()
    fields = _gemma(settings, common, _proportional_rope(settings, common["head_dim"]))
    head_dim, shared = (
        get("attention.key_length_swa", int),
        get("attention.shared_kv_layers", int, 0),
    )
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        settings.require(key, head_dim)
    full = [i for i in layers if fields["layer_types"][i] == _FULL] or [0]
    sliding = [i for i in layers if i not in full] or full
    kv_heads, widths = settings.per_layer(_KV_HEADS, int), settings.per_layer(_WIDTH, int)
    own = layers[: max(len(layers) - shared, 1)]
    fields |= {
        "model_type": "gemma4_text",
        "head_dim": head_dim,
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": _same(settings, _KV_HEADS, [kv_heads[i] for i in sliding]),
        "num_global_key_value_heads": _same(settings, _KV_HEADS, [kv_heads[i] for i in full]),
        "attention_k_eq_v": settings.has(full[0], "attn_k.weight")
        and not settings.has(full[0], "attn_v.weight"),
        "num_kv_shared_layers": shared,
        "intermediate_size": _same(settings, _WIDTH, [widths[i] for i in own]),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input", int, 0),
    }
    if table := settings.tensors.get("per_layer_token_embd.weight"):
        fields["vocab_size_per_layer_input"] = table.shape[0]
    width, count = get("expert_feed_forward_length", int, None), get("expert_count", int, 0)
    if count:
        fields |= {"enable_moe_block": True, "num_experts": count, "moe_intermediate_size": width}
        fields["top_k_experts"] = get("expert_used_count", int)
    return fields


def _proportional_rope(settings: Settings, head_dim: int) -> Fields:
    """It is stored as divisors, which are huge for the pairs that do not turn."""
    settings.require("rope.dimension_count", head_dim)
    divisors = settings.read_vector("rope_freqs.weight")
    turning = divisors.count(1)
    if 2 * len(divisors) != head_dim or not all(each > _STILL for each in divisors[turning:]):
        raise settings.header.refusal("rope_freqs.weight", divisors)
    share = turning / max(len(divisors), 1)
    return plain_rope(settings) | {"rope_type": "proportional", "partial_rotary_factor": share}


def _lfm2(settings: Settings, common: Fields) -> Fields:
    kv_heads = settings.per_layer(_KV_HEADS, int)
    settings.require("attention.sliding_window", 0)
    return {
        "model_type": "lfm2",
        "layer_types": [_FULL if count else "conv" for count in kv_heads],
        "num_key_value_heads": _same(settings, _KV_HEADS, [n for n in kv_heads if n] or [1]),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": settings.get("shortconv.l_cache", int),
        "conv_bias": any(settings.has(i, "shortconv.in_proj.bias") for i in settings.layers()),
    }


def _qwen3_5(settings: Settings, common: Fields) -> Fields:
    get, heads = settings.get, settings.get("ssm.time_step_rank", int)
    # The tensors tell the layers apart as well, and M-RoPE's sections do not matter to text.
    get("full_attention_interval", int, None)
    for key in ("attention.recurrent_layers", "rope.dimension_sections"):
        get(key, list, None)
    are_recurrent = [settings.has(layer, "ssm_a") for layer in settings.layers()]
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if each else _FULL for each in are_recurrent],
        "rope_parameters": rope_fields(settings, common["head_dim"], may_be_partial=True),
        "linear_conv_kernel_dim": get("ssm.conv_kernel", int),
        "linear_num_key_heads": get("ssm.group_count", int),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": get("ssm.state_size", int),
        "linear_value_head_dim": get("ssm.inner_size", int) // max(heads, 1),
        "mtp_num_hidden_layers": get("nextn_predict_layers", int, 0),
    }


def _qwen3_5_moe(settings: Settings, common: Fields) -> Fields:
    get = settings.get
    return (_qwen3_5(settings, common) | _experts(settings, "num_experts")) | {
        "model_type": "qwen3_5_moe_text",
        "intermediate_size": get(_WIDTH, int, None),
        "moe_intermediate_size": get("expert_feed_forward_length", int),
        "shared_expert_intermediate_size": get("expert_shared_feed_forward_length", int),
    }


def _same(settings: Settings, key: str, values: Sequence[int]) -> int:
    if len(set(values)) > 1:
        raise settings.refusal(key, settings.per_layer(key, int))
    return values[0]


#: Each gets the fields that all have, and may replace them.
FAMILIES: dict[str, Callable[[Settings, Fields], Fields]] = {
    "llama": _llama,
    "qwen2": _plain("qwen2"),
    "qwen3": _plain("qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "smollm3": _smollm3,
    "phi3": _phi3,
}
