"""LFM2 and LFM2.5: most layers have a short convolution in place of attention."""

from edgespec_export.blocks import (
    AttentionNames,
    attention,
    embed,
    gated_mlp,
    head,
    rope,
    short_convolution,
)
from edgespec_export.builder import Builder
from edgespec_export.family import Family, Fields
from edgespec_export.parts import Size
from edgespec_export.refusals import require_factor

_ATTENTION = AttentionNames(
    "operator_norm", "self_attn.out_proj", "self_attn.q_layernorm", "self_attn.k_layernorm"
)
_MLP = ["feed_forward.w1", "feed_forward.w3", "feed_forward.w2"]
_USUAL_EPSILON = 1e-5
# Published configs repeat a size in these, or say how training began.
_UNREAD = (
    *("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "theta"),
    *("block_mlp_init_scale", "block_out_init_scale"),
    *("block_use_xavier_init", "conv_use_xavier_init"),
)


def build(model: Builder) -> None:
    x, positions, width = embed(model), rope(model), _mlp_width(model)
    for layer in model.layers(["conv", "full_attention"]):
        if layer.kind == "conv":
            x = short_convolution(layer, x)
        else:
            x = attention(layer, x, positions, names=_ATTENTION, qk_norm=True)
        x = gated_mlp(layer, x, names=_MLP, norm="ffn_norm", width=width)
    head(model, x, norm="embedding_norm")


def _mlp_width(model: Builder) -> Size:
    c, width = model.config, model.count("intermediate_size").length
    if c.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        factor = require_factor("block_ffn_dim_multiplier", c.block_ffn_dim_multiplier)
        step = model.count("block_multiple_of").length
        width = -(-int(factor * width) // step) * step
    return Size(width, "block_ff_dim or intermediate_size, and block_auto_adjust_ff_dim")


def _with_usual_epsilon(fields: Fields) -> tuple[Fields, Fields]:
    return {**fields, "rms_norm_eps": fields.get("norm_eps", _USUAL_EPSILON)}, {}


FAMILIES = [
    Family(
        "lfm2",
        build,
        fields=["rms_norm_eps", "block_ff_dim", "tie_embedding", *_UNREAD],
        neutral={"block_use_swiglu": True, "use_pos_enc": True},
        translate=_with_usual_epsilon,
        spellings={"rms_norm_eps": "norm_eps"},
    )
]
