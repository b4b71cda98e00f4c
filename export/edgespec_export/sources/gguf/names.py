"""From llama.cpp's tensors to those of transformers."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgespec.errors import ExportError
from edgespec_export.heads.signs import MTP_PREFIX
from edgespec_export.sources.gguf import blocks
from edgespec_export.sources.gguf.file import Header, StoredTensor

#: These become settings of RoPE.
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "token_embd_norm.weight": "model.embedding_norm.weight",
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}
_BESIDE_MTP_LAYER = {
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}


def _modules(names: Mapping[str, str]) -> dict[str, str]:
    pairs = itertools.product(names.items(), ("weight", "bias"))
    return {f"{stored}.{kind}": f"{own}.{kind}" for (stored, own), kind in pairs}


def _experts(up: str, down: str) -> dict[str, str]:
    ups = {f"ffn_{x}_exps.weight": up for x in ("gate", "up", "gate_up")}
    return ups | {"ffn_down_exps.weight": down}


_IN_LAYERS = _experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj") | _modules(
    {
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_output": "self_attn.o_proj",
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")},
        **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
        **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
        "ffn_gate_inp": "mlp.gate",
    }
)
_GEMMA3 = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = _GEMMA3 | {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in "12"},
    "ffn_gate_inp": "router.proj",
}
_LFM2 = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{x}": f"feed_forward.w{n}" for x, n in (("gate", 1), ("down", 2), ("up", 3))},
}
_QWEN3_5 = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"} | _modules(
    {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }
)
_IN_LAYERS_OF_FAMILIES = {
    "phi3": _modules({"ffn_up": "mlp.gate_up_proj"}),
    "granitemoe": _modules({"ffn_gate_inp": "block_sparse_moe.router.layer"})
    | _experts("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    "gemma3_text": _modules(_GEMMA3),
    "gemma4_text": _modules(_GEMMA4)
    | _experts("experts.gate_up_proj", "experts.down_proj")
    | {
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    },
    "lfm2": _modules(_LFM2),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_5),
}


def group_by_name(header: Header, config: Mapping[str, Any]) -> dict[str, list[StoredTensor]]:
    """Experts' gate and up are one tensor to transformers, and the gate comes first."""
    family = config["model_type"]
    in_layers = _IN_LAYERS | _IN_LAYERS_OF_FAMILIES.get(family, {})
    named: dict[str, list[StoredTensor]] = {}
    for stored_name, tensor in sorted(_unfused(header, config), key=lambda pair: pair[0]):
        if stored_name in _ROPE_TENSORS:
            continue
        if (name := _own_name(stored_name, in_layers, config)) is None:
            raise ExportError(
                f"{header.name} has a tensor {stored_name} that a {family} model does not use; "
                "choose a file of an unmodified architecture."
            )
        if not blocks.can_dequantise(tensor.kind):
            raise header.refusal(f"the type of {stored_name}", tensor.kind.name)
        earlier = named.setdefault(name, [])
        if 0 in tensor.shape or any(len(t.shape) != 3 or t.shape != tensor.shape for t in earlier):
            raise header.damaged(f"{stored_name} has the shape {list(tensor.shape)}")
        earlier.append(_unsqueezed(name, tensor))
    return named


def _own_name(stored: str, in_layers: Mapping[str, str], config: Mapping[str, Any]) -> str | None:
    if not (match := re.fullmatch(r"blk\.(\d{1,9})\.(.+)", stored)):
        return _OUTSIDE_LAYERS.get(stored)
    prefix, layer, name = "model.", int(match[1]), match[2]
    beyond = layer - config["num_hidden_layers"]
    if 0 <= beyond < config.get("mtp_num_hidden_layers", 0):
        prefix, layer = MTP_PREFIX, beyond
        if name in _BESIDE_MTP_LAYER:
            return MTP_PREFIX + _BESIDE_MTP_LAYER[name]
    return f"{prefix}layers.{layer}.{in_layers[name]}" if name in in_layers else None


def _unfused(header: Header, config: Mapping[str, Any]) -> Iterator[tuple[str, StoredTensor]]:
    """The converter may join matrices that read the same input."""
    for name, tensor in header.tensors.items():
        match = re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name)
        parts = _parts(header, config, match[1], match[2], tensor) if match else {}
        if not match or not parts:
            yield name, tensor
            continue
        if min(parts.values()) < 1 or sum(parts.values()) != tensor.shape[0]:
            raise header.damaged(f"{name} has the shape {list(tensor.shape)}")
        pieces = _split(tensor, list(parts.values()))
        yield from zip((f"{match[1]}.{part}.{match[3]}" for part in parts), pieces, strict=True)


def _parts(
    header: Header, config: Mapping[str, Any], layer: str, module: str, tensor: StoredTensor
) -> dict[str, int]:
    """With the rows of each. Nothing if it is whole to transformers too."""
    rows = tensor.shape[0] if tensor.shape else 0
    if module == "ssm_beta_alpha":
        return dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
    if module == "attn_qkv_gate" and (out := header.tensors.get(f"{layer}.ssm_out.weight")):
        return {"attn_qkv": rows - out.shape[-1], "attn_gate": out.shape[-1]}
    out = header.tensors.get(f"{layer}.attn_output.weight")
    if module != "attn_qkv" or not out or config["model_type"] == "phi3":
        return {}
    # Qwen3.5's queries come with gates.
    queries = out.shape[-1] * (1 + config["model_type"].startswith("qwen3_5"))
    return {"attn_q": queries, **dict.fromkeys(("attn_k", "attn_v"), (rows - queries) // 2)}


def _split(tensor: StoredTensor, counts: Sequence[int]) -> Iterator[StoredTensor]:
    stops = list(itertools.accumulate(counts))
    return map(tensor.rows, [0, *stops], stops)


def _unsqueezed(name: str, tensor: StoredTensor) -> StoredTensor:
    """The converter drops axes of length 1."""
    shape = tensor.shape
    if re.search(r"\.(conv1d|conv\.conv)\.weight", name) and len(shape) == 2:
        return replace(tensor, shape=(shape[0], 1, shape[1]))
    if name.endswith("shared_expert_gate.weight") and len(shape) == 1:
        return replace(tensor, shape=(1, *shape))
    return tensor
