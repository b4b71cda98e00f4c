"""Gemma 4: Gemma 3's block, with shared caches, per-layer embeddings or experts."""

import torch

from edgespec.bundle.ops import Activation, Gate, Linear, MappedEmbed, Norm
from edgespec_export.blocks import (
    ExpertNames,
    Stream,
    attention,
    embed,
    gated_mlp,
    head,
    llama_qkv,
    post_norm,
    project_out,
    rope_by_type,
    shared_attention,
    top_k_experts,
)
from edgespec_export.blocks.experts import Routing
from edgespec_export.builder import Builder, Layer
from edgespec_export.families.gemma3 import GELU
from edgespec_export.family import Family
from edgespec_export.lazy_model import PER_LAYER_TABLE
from edgespec_export.parts import Part, Size
from edgespec_export.refusals import refusal

_EXPERT = "experts.{}"
_EXPERTS = [
    ExpertNames("router.proj.weight", ("experts.gate_up_proj",), "experts.down_proj"),
    # As quantisers save them.
    ExpertNames(
        "router.proj.weight",
        (f"{_EXPERT}.gate_proj.weight", f"{_EXPERT}.up_proj.weight"),
        f"{_EXPERT}.down_proj.weight",
    ),
]
_PER_LAYER_WIDTH = "hidden_size_per_layer_input"
_SMALLEST_GAIN = 1e-6


def build(model: Builder) -> None:
    c = model.config
    x, positions, sources = embed(model, c.hidden_size**0.5), rope_by_type(model), _sources(model)
    per_layer = _per_layer_inputs(model, x) if getattr(c, _PER_LAYER_WIDTH, 0) else None
    for layer in model.layers():
        layer.explain("self_attn.", "num_kv_shared_layers or attention_k_eq_v")
        rope, is_shared = positions[layer.kind], layer.index in sources
        if is_shared:
            attended = shared_attention(layer, x, rope, sources[layer.index], bias=c.attention_bias)
            for unused in ("k_proj", "v_proj", "k_norm"):
                model.skip(f"{layer.prefix}self_attn.{unused}.weight")
        else:
            q, k, v = llama_qkv(layer)
            attended = attention(
                layer,
                x,
                rope,
                qkv=[q, k, k if c.attention_k_eq_v and layer.kind == "full_attention" else v],
                bias=c.attention_bias,
                qk_norm=True,
                value_norm=True,
                scale=1.0,
                residual=False,
            )
        x = after_attention(layer, x, attended, is_shared and c.use_double_wide_mlp, per_layer)
    head(model, x, soft_cap=c.final_logit_softcapping)


def after_attention(
    layer: Layer, x: Stream, attended: Stream, is_wide: bool = False, per_layer: str | None = None
) -> Stream:
    c, scalar = layer.model.config, layer.model.number(f"{layer.prefix}layer_scalar")
    x = post_norm(layer, attended, "post_attention_layernorm", x)
    width = Size(c.intermediate_size * (1 + is_wide), "intermediate_size, use_double_wide_mlp")
    fed = gated_mlp(
        layer, x, norm="pre_feedforward_layernorm", width=width, gelu=True, residual=False
    )
    if getattr(c, "enable_moe_block", False):
        dense = post_norm(layer, fed, "post_feedforward_layernorm_1", None)
        fed = post_norm(layer, _experts(layer, x), "post_feedforward_layernorm_2", dense)
    if per_layer is None:
        return post_norm(layer, fed, "post_feedforward_layernorm", x, scalar)
    x = post_norm(layer, fed, "post_feedforward_layernorm", x)
    recalled = _per_layer_block(layer, x, per_layer)
    return post_norm(layer, recalled, "post_per_layer_input_norm", x, scalar)


def _sources(model: Builder) -> dict[int, int]:
    """For each layer that shares a cache, the last layer of its type that has one."""
    shared, types = model.config.num_kv_shared_layers, model.config.layer_types
    own = len(types) - shared
    last = {kind: index for index, kind in enumerate(types[: max(own, 0)])}
    if shared < 0 or last.keys() != set(types):
        raise refusal("num_kv_shared_layers", shared, "each type of layer needs one with a cache")
    return {index: last[types[index]] for index in range(own, len(types))}


def _per_layer_inputs(model: Builder, x: Stream) -> str:
    """Every layer's, side by side."""
    c, width = model.config, model.count(_PER_LAYER_WIDTH)
    tokens = model.count("vocab_size_per_layer_input")
    if tokens.length < c.vocab_size:
        raise refusal(tokens.fields, tokens.length, f"the vocabulary has {c.vocab_size} tokens")
    joined = Size(c.num_hidden_layers * width.length, f"num_hidden_layers and {width.fields}")
    rows = Part.whole(PER_LAYER_TABLE, tokens, joined).narrow(0, model.vocab_size)
    table = model.matrix("per_layer", [rows.times((width.length / 2) ** 0.5)], "mapped table")
    weight = Part.whole(f"{model.prefix}per_layer_model_projection.weight", joined, model.hidden)
    project = Linear(x.value, "per_layer.projected", model.matrix("per_layer.projected", [weight]))
    gain = model.gain(f"{model.prefix}per_layer_projection_norm", width)
    mix = Norm(
        project.output,
        "per_layer.inputs",
        joined.length,
        model.vector("per_layer.gain", gain),
        # The model divides the projection by the root of its inputs, which only this notices.
        x.epsilon * c.hidden_size,
        scale=0.5**0.5,
        residual="per_layer.embedded",
        groups=c.num_hidden_layers,
    )
    model.add(MappedEmbed("per_layer.embedded", table), project, mix)
    return mix.output


def _per_layer_block(layer: Layer, x: Stream, inputs: str) -> Stream:
    model, width = layer.model, layer.model.size(_PER_LAYER_WIDTH)
    narrowing = layer.weight("per_layer_input_gate", width, model.hidden)
    gate = project_out(layer, "per_layer.gate", x.value, narrowing, None).output
    gated, column = layer.name("per_layer.gated"), layer.index * width.length
    model.add(Gate(inputs, gate, gated, width.length, Activation.GELU, column))
    widening = layer.weight("per_layer_projection", model.hidden, width)
    return x.at(project_out(layer, "per_layer.out", gated, widening, None).output)


def _experts(layer: Layer, x: Stream) -> Stream:
    """The operator has one norm, the experts'. So the router's weights swap it for their own."""
    model, count = layer.model, layer.model.count("num_experts")
    gain = layer.gain("pre_feedforward_layernorm_2")
    own_gain = Part.whole(f"{layer.prefix}router.scale", model.hidden)

    def router(stored: Part) -> Part:
        return stored.through(_exchange_gains, own_gain, gain).times(model.hidden.length**-0.5)

    scales = Part.whole(f"{layer.prefix}router.per_expert_scale", count)
    return top_k_experts(
        layer,
        x,
        _EXPERTS,
        count_field="num_experts",
        width_field="moe_intermediate_size",
        top_k_field="top_k_experts",
        routing=Routing(gain.through(_not_zero), router, scales),
        gelu=True,
        residual=False,
    )


def _not_zero(gain: torch.Tensor) -> torch.Tensor:
    return gain.where(gain.abs() >= _SMALLEST_GAIN, _SMALLEST_GAIN)


def _exchange_gains(rows: torch.Tensor, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return rows * own / _not_zero(other)


def _family(name: str, *fields: str) -> Family:
    sizes = "global_head_dim", "num_global_key_value_heads", "per_layer_config"
    return Family(
        f"{name}_text",
        build,
        fields=["final_logit_softcapping", *sizes, *fields],
        # Only the rows of an image see each other.
        neutral=GELU | {"use_bidirectional_attention": "vision"} | _ABSENT[name],
        wrappers=[name],
        folds=[],
        needs_bos=True,
    )


_ABSENT = {
    "gemma4": {},
    "gemma4_unified": {"enable_moe_block": False, _PER_LAYER_WIDTH: 0},
}
FAMILIES = [
    _family("gemma4", "num_experts"),
    _family("gemma4_unified", "vocab_size_per_layer_input"),
]
