"""Gemma 3: a norm after each block too, GELU, and mostly sliding windows."""

from edgespec_export.blocks import attention, embed, gated_mlp, head, post_norm, rope_by_type
from edgespec_export.builder import Builder
from edgespec_export.family import Family
from edgespec_export.refusals import require_factor

GELU = {"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"}


def build(model: Builder) -> None:
    c, model.has_centred_gains = model.config, True
    scale = require_factor("query_pre_attn_scalar", c.query_pre_attn_scalar) ** -0.5
    x, positions = embed(model, c.hidden_size**0.5), rope_by_type(model)
    for layer in model.layers():
        attended = attention(
            layer,
            x,
            positions[layer.kind],
            bias=c.attention_bias,
            qk_norm=True,
            scale=scale,
            residual=False,
        )
        x = post_norm(layer, attended, "post_attention_layernorm", x)
        fed = gated_mlp(layer, x, norm="pre_feedforward_layernorm", gelu=True, residual=False)
        x = post_norm(layer, fed, "post_feedforward_layernorm", x)
    head(model, x, soft_cap=c.final_logit_softcapping)


FAMILIES = [
    Family(
        "gemma3_text",
        build,
        fields=[
            *("query_pre_attn_scalar", "final_logit_softcapping"),
            *("sliding_window_pattern", "rope_local_base_freq"),
        ],
        neutral=GELU,
        wrappers=["gemma3"],
        folds=["values"],
        needs_bos=True,
    )
]
