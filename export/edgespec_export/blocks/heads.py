"""The sizes of grouped-query attention."""

from dataclasses import dataclass
from typing import Any

from edgespec.bundle.ops import MAX_HEAD_DIM
from edgespec_export.builder import Builder
from edgespec_export.parts import Size
from edgespec_export.refusals import refusal, require_count

_BY_TYPE = ("head_dim", "num_key_value_heads")


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    dim: int

    @property
    def queries(self) -> Size:
        return Size(self.count * self.dim, "num_attention_heads and head_dim")

    @property
    def keys(self) -> Size:
        return Size(self.kv_count * self.dim, "num_key_value_heads and head_dim")


def heads_of(model: Builder, layer_type: str | None = None) -> Heads:
    """In Gemma 4 they differ by the type of layer."""
    c = model.config
    if layer_type and c.is_heterogeneous:
        c = _config_of(c, layer_type)
    count, kv_count = c.num_attention_heads, c.num_key_value_heads
    dim = int(getattr(c, "head_dim", None) or c.hidden_size // count)
    if count % kv_count:
        reason = f"that does not divide the {count} heads"
        raise refusal(model.spell("num_key_value_heads"), kv_count, reason)
    if dim % 2 or not 0 < dim <= MAX_HEAD_DIM:
        raise refusal("head_dim", dim, f"it must be even and at most {MAX_HEAD_DIM}")
    return Heads(count, kv_count, dim)


def _config_of(config: Any, layer_type: str) -> Any:
    if other := config.per_layer_attributes - set(_BY_TYPE):
        raise refusal("per_layer_config", min(other), f"only {' and '.join(_BY_TYPE)} may differ")
    try:
        own = config.per_layer_config[layer_type]
    except ValueError as error:
        raise refusal("per_layer_config", layer_type, "layers of one type must agree") from error
    for name in _BY_TYPE:
        require_count(f"{name} of the {layer_type} layers", getattr(own, name))
    return own
