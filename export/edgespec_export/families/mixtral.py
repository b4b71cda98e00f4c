"""Mixtral: Mistral, with a few large experts in every layer."""

from edgespec_export.blocks import STACKED, ExpertNames, attention, embed, head, rope, top_k_experts
from edgespec_export.builder import Builder
from edgespec_export.family import Family

_EXPERT = "block_sparse_moe.experts.{}"
_NAMES = ExpertNames(
    "block_sparse_moe.gate.weight",
    (f"{_EXPERT}.w1.weight", f"{_EXPERT}.w3.weight"),
    f"{_EXPERT}.w2.weight",
)


def build(model: Builder) -> None:
    x, positions = embed(model), rope(model)
    for layer in model.layers():
        x = top_k_experts(layer, attention(layer, x, positions), [_NAMES, STACKED])
    head(model, x)


FAMILIES = [Family("mixtral", build, fields=["num_experts", "num_local_experts"])]
