"""SmolLM3: Llama, with no position embedding in every fourth layer."""

from edgespec_export.blocks import attention, embed, gated_mlp, head, no_rope, rope
from edgespec_export.builder import Builder
from edgespec_export.family import Family
from edgespec_export.refusals import refusal


def build(model: Builder) -> None:
    c = model.config
    if len(c.no_rope_layers) < c.num_hidden_layers:
        raise refusal("no_rope_layers", c.no_rope_layers, "it must list every layer")
    x, positions, no_positions = embed(model), rope(model), no_rope(model)
    for layer in model.layers():
        # Despite the field's name, 1 means RoPE.
        chosen = positions if c.no_rope_layers[layer.index] else no_positions
        x = attention(layer, x, chosen, bias=c.attention_bias)
        x = gated_mlp(layer, x, bias=c.mlp_bias)
    head(model, x)


FAMILIES = [Family("smollm3", build, fields=["no_rope_layers"])]
