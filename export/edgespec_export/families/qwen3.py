"""Qwen3, dense or a mixture: each head's queries and keys are normalised before RoPE."""

import functools
from collections.abc import Callable

from edgespec_export.blocks import (
    STACKED,
    ExpertNames,
    Stream,
    attention,
    embed,
    gated_mlp,
    head,
    rope,
    top_k_experts,
)
from edgespec_export.builder import Builder, Layer
from edgespec_export.family import Family
from edgespec_export.refusals import require_count

_EXPERT = "mlp.experts.{}"
EXPERT_NAMES = ExpertNames(
    "mlp.gate.weight",
    (f"{_EXPERT}.gate_proj.weight", f"{_EXPERT}.up_proj.weight"),
    f"{_EXPERT}.down_proj.weight",
)


def build(model: Builder, feed_forward: Callable[[Layer, Stream], Stream] = gated_mlp) -> None:
    x, positions = embed(model), rope(model)
    for layer in model.layers():
        x = attention(layer, x, positions, bias=model.config.attention_bias, qk_norm=True)
        x = feed_forward(layer, x)
    head(model, x)


def _experts_or_mlp(layer: Layer, x: Stream) -> Stream:
    c = layer.model.config
    layer.explain("mlp.", "decoder_sparse_step, mlp_only_layers")
    step = require_count("decoder_sparse_step", c.decoder_sparse_step)
    if (layer.index + 1) % step or layer.index in (c.mlp_only_layers or []):
        return gated_mlp(layer, x)
    return top_k_experts(
        layer,
        x,
        [EXPERT_NAMES, STACKED],
        count_field="num_experts",
        width_field="moe_intermediate_size",
        normalise_gates=c.norm_topk_prob,
    )


FAMILIES = [
    Family("qwen3", build),
    Family(
        "qwen3_moe",
        functools.partial(build, feed_forward=_experts_or_mlp),
        fields=["num_experts", "num_local_experts"],
    ),
]
