"""Phi-3 and Phi-4: Llama with fused matrices. In Phi-4-mini, only part of a head turns."""

from edgespec_export.blocks import attention, embed, gated_mlp, head, heads_of, rope
from edgespec_export.builder import Builder
from edgespec_export.family import Family
from edgespec_export.parts import Size

# Published configs have these, and transformers does not read them.
_NEUTRAL = {
    "attention_bias": False,
    "mlp_bias": False,
    "lm_head_bias": False,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
}


def build(model: Builder) -> None:
    x, positions, heads = embed(model), rope(model, may_be_partial=True), heads_of(model)
    rows = [heads.queries.length, heads.keys.length, heads.keys.length]
    all_rows = Size(sum(rows), "num_attention_heads and num_key_value_heads")
    for layer in model.layers():
        qkv = layer.weight("self_attn.qkv_proj", all_rows, model.hidden).split(*rows)
        x = attention(layer, x, positions, qkv=qkv)
        x = gated_mlp(layer, x, names=["mlp.gate_up_proj", "mlp.down_proj"])
    head(model, x)


FAMILIES = [Family("phi3", build, fields=["partial_rotary_factor"], neutral=_NEUTRAL)]
