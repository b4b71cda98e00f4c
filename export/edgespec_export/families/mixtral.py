"""Mixtral: Mistral, with a few large experts in every layer."""

from typing import Any

from edgespec_export.families.decoder import Decoder
from edgespec_export.families.top_k import STACKED, TensorNames, TopKLayers

_EXPERT = "block_sparse_moe.experts.{}"
_NAMES = TensorNames(
    "block_sparse_moe.gate.weight",
    (f"{_EXPERT}.w1.weight", f"{_EXPERT}.w3.weight"),
    f"{_EXPERT}.w2.weight",
)


def describe(config: Any) -> Decoder:
    layers = range(config.num_hidden_layers)
    return Decoder(config, sparse=TopKLayers(config, (_NAMES, STACKED), layers))
