"""Qwen2 and Qwen2.5: queries, keys and values have a bias."""

from edgespec_export.blocks import attention, embed, gated_mlp, head, rope
from edgespec_export.builder import Builder
from edgespec_export.family import Family


def build(model: Builder) -> None:
    x, positions = embed(model), rope(model)
    for layer in model.layers():
        x = attention(layer, x, positions, bias=True, output_bias=False)
        x = gated_mlp(layer, x)
    head(model, x)


FAMILIES = [Family("qwen2", build)]
