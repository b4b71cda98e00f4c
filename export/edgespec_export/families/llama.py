"""Llama 1 to 3, and the many models that share its layout, such as SmolLM2."""

from edgespec_export.blocks import attention, embed, gated_mlp, head, rope
from edgespec_export.builder import Builder
from edgespec_export.family import Family


def build(model: Builder) -> None:
    x, positions = embed(model), rope(model)
    for layer in model.layers():
        x = attention(layer, x, positions, bias=model.config.attention_bias)
        x = gated_mlp(layer, x, bias=model.config.mlp_bias)
    head(model, x)


FAMILIES = [Family("llama", build, wrappers=["idefics3", "smolvlm"])]
