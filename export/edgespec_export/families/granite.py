"""Granite 3, dense or a mixture, and Granite 4.0 without Mamba: Llama with four multipliers."""

import functools
from collections.abc import Callable

from edgespec.bundle.manifest import UNSCALED
from edgespec.errors import ExportError
from edgespec_export.blocks import (
    ExpertNames,
    Stream,
    attention,
    embed,
    gated_mlp,
    head,
    no_rope,
    rope,
    top_k_experts,
)
from edgespec_export.builder import Builder, Layer
from edgespec_export.family import Family
from edgespec_export.refusals import refusal, require_factor

_MULTIPLIERS = (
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


def build(
    model: Builder, feed_forward: Callable[[Layer, Stream], Stream], has_rope: bool = True
) -> None:
    c = model.config
    embedding, residual, scores, logits = (require_factor(n, getattr(c, n)) for n in _MULTIPLIERS)
    # Even if all are 1, since a Granite bundle without them is taken for an older one.
    model.blueprint.scales = UNSCALED
    x = embed(model, embedding, branch_scale=residual)
    positions = rope(model) if has_rope else no_rope(model)
    for layer in model.layers():
        x = attention(layer, x, positions, bias=c.attention_bias, scale=scores)
        x = feed_forward(layer, x)
    head(model, x, scale=1 / logits)


def build_dense(model: Builder) -> None:
    build(model, lambda layer, x: gated_mlp(layer, x, bias=model.config.mlp_bias))


def build_mixture(model: Builder) -> None:
    build(model, lambda layer, x: top_k_experts(layer, x, _FORMS))


def build_hybrid(model: Builder) -> None:
    c = model.config
    # transformers calls its Mamba layers "linear_attention".
    if set(c.layer_types) - {"attention", "full_attention"}:
        raise ExportError(
            "This Granite has Mamba layers (layer_types), which edgespec does not implement; "
            'choose one without "-h-" in its name, such as ibm-granite/granite-4.0-1b.'
        )
    if c.num_local_experts:
        raise refusal("num_local_experts", c.num_local_experts)
    names = ["shared_mlp.input_linear", "shared_mlp.output_linear"]
    mlp = functools.partial(gated_mlp, names=names, width=model.size("shared_intermediate_size"))
    build(model, mlp, has_rope=c.position_embedding_type == "rope")


FAMILIES = [
    Family("granite", build_dense, fields=_MULTIPLIERS),
    Family("granitemoe", build_mixture, fields=[*_MULTIPLIERS, "num_local_experts"]),
    Family(
        "granitemoehybrid",
        build_hybrid,
        fields=[*_MULTIPLIERS, "num_local_experts", "shared_intermediate_size"],
        neutral={"normalization_function": "rmsnorm"},
    ),
]
