"""Qwen3, dense or a mixture: each head's queries and keys are normalised before RoPE."""

from dataclasses import replace
from typing import Any

from edgespec_export.families.decoder import Decoder
from edgespec_export.families.top_k import STACKED, TensorNames, TopKLayers
from edgespec_export.refusals import require_count

_EXPERT = "mlp.experts.{}"
_NAMES = TensorNames(
    "mlp.gate.weight",
    (f"{_EXPERT}.gate_proj.weight", f"{_EXPERT}.up_proj.weight"),
    f"{_EXPERT}.down_proj.weight",
)


def describe(config: Any) -> Decoder:
    bias = config.attention_bias
    return Decoder(config, qkv_bias=bias, output_bias=bias, qk_norm=True)


def describe_mixture(config: Any) -> Decoder:
    step = require_count("decoder_sparse_step", config.decoder_sparse_step)
    sparse = TopKLayers(
        config,
        (_NAMES, STACKED),
        set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers or []),
        count_field="num_experts",
        width_field="moe_intermediate_size",
        layers_field="decoder_sparse_step, mlp_only_layers",
        normalise_gates=config.norm_topk_prob,
    )
    return replace(describe(config), sparse=sparse)
