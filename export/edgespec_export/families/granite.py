"""Granite 3, dense or a mixture: Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from edgespec_export.families.decoder import Decoder
from edgespec_export.families.top_k import TensorNames, TopKLayers
from edgespec_export.refusals import require_factor

_FORMS = tuple(
    TensorNames(
        f"block_sparse_moe.{router}", (f"block_sparse_moe.{up}",), f"block_sparse_moe.{down}"
    )
    for router, up, down in [
        ("router.layer.weight", "input_linear.weight", "output_linear.weight"),
        ("router.weight", "experts.gate_up_proj", "experts.down_proj"),
    ]
)


def describe(config: Any) -> Decoder:
    def multiplier(name: str) -> float:
        return require_factor(name, getattr(config, name))

    return Decoder(
        config,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        attention_scale=multiplier("attention_multiplier"),
        embedding_scale=multiplier("embedding_multiplier"),
        branch_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )


def describe_mixture(config: Any) -> Decoder:
    sparse = TopKLayers(config, _FORMS, range(config.num_hidden_layers))
    return replace(describe(config), sparse=sparse)
