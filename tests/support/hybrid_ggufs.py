"""What llama.cpp's converter does to Gemma, LFM2 and Qwen3.5 in particular."""

import re

import numpy as np

_SLIDING, _FULL = "sliding_attention", "full_attention"
_BESIDE_MTP_LAYER = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def named_tensors(model, mtp):
    """Under the names that the gguf package's map expects. It lacks MTP's, which are final."""
    scalars = [(f"{n}.weight", b) for n, b in model.named_buffers() if n.endswith("layer_scalar")]
    for name, tensor in [*model.named_parameters(), *scalars]:
        yield name.replace("dt_bias", "dt_proj.bias"), tensor.data
    for name, tensor in mtp.named_parameters() if mtp else ():
        layer = model.config.num_hidden_layers
        if own := _BESIDE_MTP_LAYER.get(name.removesuffix(".weight")):
            yield f"blk.{layer}.nextn.{own}.weight", tensor.data
        else:
            yield name.replace("layers.0", f"model.layers.{layer}"), tensor.data


def vector(architecture, name, values):
    if architecture in ("gemma3", "qwen35", "qwen35moe") and re.search(r"(?<!ssm_)norm\.", name):
        return values + 1
    if name.endswith("ssm_a"):
        return -np.exp(values)
    return values.squeeze() if re.search("conv|inp_shexp", name) else values


def value_heads_in_turn(config, name, shape):
    """Stored head i reads key head i modulo their number."""
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    originals = [(i % keys) * (heads // keys) + i // keys for i in range(heads)]
    size = config.linear_value_head_dim
    channels = np.concatenate([np.arange(head * size, (head + 1) * size) for head in originals])
    if re.search("attn_qkv|attn_gate|ssm_conv1d", name):
        first = shape[0] - len(channels)
        return np.concatenate([np.arange(first), first + channels])
    if re.search("ssm_(a|alpha|beta|dt)\\b", name):
        return np.array(originals)
    return (slice(None), channels) if "ssm_out" in name else np.arange(shape[0])


def proportional_divisors(model):
    return np.float32(np.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1, 1e30))


def settings(model, architecture):
    own = {"gemma3": _gemma, "gemma4": _gemma4, "lfm2": _lfm2, "qwen35": _qwen, "qwen35moe": _qwen}
    return own[architecture](model) if architecture in own else {}


def _gemma(model):
    sliding, full = (model.config.rope_parameters[kind] for kind in (_SLIDING, _FULL))
    return {
        "rope.freq_base": float(full["rope_theta"]),
        "rope.freq_base_swa": float(sliding["rope_theta"]),
        "rope.scaling.type": "linear" if "factor" in full else None,
        "rope.scaling.factor": full.get("factor"),
        "final_logit_softcapping": model.config.final_logit_softcapping,
    }


def _gemma4(model):
    config, layers = model.config, model.model.layers
    sliding, full = layers[0].self_attn.head_dim, layers[-1].self_attn.head_dim
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    each = [config.per_layer_config[index] for index in range(len(layers))]
    return _gemma(model) | {
        **dict.fromkeys(sizes, full),
        **{f"{key}_swa": sliding for key in sizes},
        "attention.head_count_kv": [own.num_key_value_heads for own in each],
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "top_k_experts", None),
    }


def _lfm2(model):
    config = model.config
    kv_heads = [config.num_key_value_heads * (kind == _FULL) for kind in config.layer_types]
    return {
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "feed_forward_length": model.model.layers[0].feed_forward.w1.out_features,
        "shortconv.l_cache": config.conv_L_cache,
    }


def _qwen(model):
    config = model.config
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": 2,
        "rope.dimension_sections": [*config.rope_parameters["mrope_section"], 0],
        "expert_count": getattr(config, "num_experts", None),
        "expert_shared_feed_forward_length": getattr(
            config, "shared_expert_intermediate_size", None
        ),
    }
