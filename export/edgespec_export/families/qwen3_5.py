"""Qwen3.5, 3.6 and 3.8, dense or a mixture: three layers of Gated DeltaNet to one of attention."""

from edgespec.bundle.ops import Activation, Gate
from edgespec_export.blocks import (
    STACKED,
    Stream,
    attention,
    delta_net,
    embed,
    gated_mlp,
    head,
    project_in,
    project_out,
    rope,
    top_k_experts,
)
from edgespec_export.blocks.mlp import NORM, swiglu_parts
from edgespec_export.blocks.rope import Rope
from edgespec_export.builder import Builder, Layer
from edgespec_export.families.qwen3 import EXPERT_NAMES
from edgespec_export.family import Family
from edgespec_export.parts import Size

_FIELDS = [
    *("partial_rotary_factor", "full_attention_interval", "mamba_ssm_dtype"),
    "mtp_num_hidden_layers",
]
_NEUTRAL = {
    "attn_output_gate": True,
    # That of DeltaNet's norm. Attention's gate is a sigmoid all the same.
    "output_gate_type": "swish",
    "mlp_only_layers": [],
    "mtp_use_dedicated_embeddings": False,
}


def build(model: Builder) -> None:
    model.has_centred_gains = True
    x, positions = embed(model), text_rope(model)
    for layer in model.layers(["linear_attention", "full_attention"]):
        is_recurrent = layer.kind == "linear_attention"
        x = delta_net(layer, x) if is_recurrent else gated_attention(layer, x, positions)
        x = feed_forward(layer, x)
    head(model, x)


def text_rope(model: Builder) -> Rope:
    """In text, M-RoPE's three positions are equal."""
    return rope(model, may_be_partial=True, ignored=["mrope_section", "mrope_interleaved"])


def gated_attention(layer: Layer, x: Stream, positions: Rope) -> Stream:
    bias = layer.model.config.attention_bias
    return attention(layer, x, positions, bias=bias, qk_norm=True, output_gate=True)


def feed_forward(layer: Layer, x: Stream) -> Stream:
    if layer.model.config.model_type != "qwen3_5_moe_text":
        return gated_mlp(layer, x)
    model, gain = layer.model, layer.gain(NORM)
    names = [f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")]
    gate, up, down = swiglu_parts(layer, names, model.size("shared_expert_intermediate_size"))
    widen = project_in(layer, "shared.gate_up", x, gain, [gate, up], "gate and up")
    narrow = project_out(layer, "shared.down", widen.output, down, None)
    row = layer.weight("mlp.shared_expert_gate", Size(1, "model_type"), model.hidden)
    share = project_in(layer, "shared.share", x, gain, [row], "router")
    with_shared, width = layer.name("shared"), model.hidden.length
    model.add(Gate(narrow.output, share.output, with_shared, width, Activation.SIGMOID, 0, x.value))
    model.smooth([up], [narrow.weight])
    return top_k_experts(
        layer,
        x,
        [STACKED, EXPERT_NAMES],
        count_field="num_experts",
        width_field="moe_intermediate_size",
        residual=x.at(with_shared),
        beside=[widen.weight, share.weight],
    )


FAMILIES = [
    Family("qwen3_5_text", build, _FIELDS, _NEUTRAL, wrappers=["qwen3_5"], folds=["values"]),
    Family(
        "qwen3_5_moe_text",
        build,
        [*_FIELDS, "num_experts", "shared_expert_intermediate_size", "intermediate_size"],
        _NEUTRAL | {"norm_topk_prob": True, "decoder_sparse_step": 1},
        wrappers=["qwen3_5_moe"],
        folds=["values"],
    ),
]
