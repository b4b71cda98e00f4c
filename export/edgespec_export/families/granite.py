"""Granite 3, dense or a mixture: Llama with four multipliers."""

from collections.abc import Callable

from edgespec_export.blocks import (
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
from edgespec_export.refusals import require_factor

MULTIPLIERS = (
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "logits_scaling",
)
_FORMS = [
    ExpertNames(
        f"block_sparse_moe.{router}", (f"block_sparse_moe.{up}",), f"block_sparse_moe.{down}"
    )
    for router, up, down in [
        ("router.layer.weight", "input_linear.weight", "output_linear.weight"),
        ("router.weight", "experts.gate_up_proj", "experts.down_proj"),
    ]
]


def build(model: Builder, feed_forward: Callable[[Layer, Stream], Stream]) -> None:
    c = model.config
    embedding, residual, scores, logits = (require_factor(n, getattr(c, n)) for n in MULTIPLIERS)
    x, positions = embed(model, embedding, branch_scale=residual), rope(model)
    for layer in model.layers():
        x = attention(layer, x, positions, bias=c.attention_bias, scale=scores)
        x = feed_forward(layer, x)
    head(model, x, scale=1 / logits)


def build_dense(model: Builder) -> None:
    build(model, lambda layer, x: gated_mlp(layer, x, bias=model.config.mlp_bias))


def build_mixture(model: Builder) -> None:
    build(model, lambda layer, x: top_k_experts(layer, x, _FORMS))


FAMILIES = [
    Family("granite", build_dense, fields=MULTIPLIERS),
    Family("granitemoe", build_mixture, fields=[*MULTIPLIERS, "num_local_experts"]),
]
