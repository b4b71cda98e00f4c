"""Kangaroo's adapter: attention and a norm, between one of the target's layers and its LM head."""

from edgespec.bundle.ops import Input
from edgespec.bundle.program import TARGET_STREAM, Program
from edgespec_export.heads import tables
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.heads.checkpoint import HeadCheckpoint
from edgespec_export.heads.layer_config import layer_config
from edgespec_export.heads.layers import layers_of


def is_adapter(checkpoint: HeadCheckpoint) -> bool:
    has_more = any(map(checkpoint.has, ("fc.weight", "layers.0.mlp.down_proj.weight")))
    return checkpoint.has("layers.0.self_attn.q_proj.weight") and not has_more


def adapter(
    head: HeadBuilder,
    prefix: str,
    names: tuple[str, str],
    *,
    tap: int,
    column: int,
    rope_base: float | None,
) -> dict[str, Program]:
    """A program that fills its cache from a tap, and one that guesses after the target's layers."""
    head.target.require_lendable("A Kangaroo or CATS head", tap)
    own = head.within(prefix)
    config = layer_config(own.checkpoint.settings, rope_base)
    hidden, layers = config.hidden, layers_of(own, config)
    x = head.add(Input("tap", hidden.length, column))
    for layer in layers[:-1]:
        x = layer.attention([layer.normed(x)], x)
    layers[-1].fill_cache(layers[-1].normed(x))
    context = head.program()

    x = head.scaled(TARGET_STREAM, hidden.length, head.target.scales.stream)
    for layer in layers:
        x = layer.attention([layer.normed(x)], x)
    tables.lm_head(head, x, hidden, own.checkpoint.take("norm.weight", hidden), config.epsilon)
    return {names[0]: context, names[1]: head.program(tap, cache_of=names[0])}
