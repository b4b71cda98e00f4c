"""Mistral: no biases, and in its first release a sliding window."""

from edgespec_export.blocks import attention, embed, gated_mlp, head, rope
from edgespec_export.builder import Builder
from edgespec_export.family import Family


def build(model: Builder) -> None:
    x, positions = embed(model), rope(model)
    for layer in model.layers():
        x = gated_mlp(layer, attention(layer, x, positions))
    head(model, x)


FAMILIES = [Family("mistral", build)]
