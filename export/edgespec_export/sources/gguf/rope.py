"""A GGUF file's RoPE, as `rope_parameters`."""

from edgespec_export.sources.gguf.settings import Fields, Settings

_YARN = {
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
    "attention_factor": ("yarn_attn_factor", float),
    "truncate": ("yarn_truncate", bool),
}


def trained_context(settings: Settings) -> Fields:
    context = settings.get("context_length", int)
    trained = settings.get("rope.scaling.original_context_length", int, context)
    return {"original_max_position_embeddings": trained}


def plain_rope(settings: Settings, key: str = "rope.freq_base") -> Fields:
    return {"rope_type": "default", "rope_theta": settings.get(key, float, 10000.0)}


def rope_fields(settings: Settings, head_dim: int, may_be_partial: bool = False) -> Fields:
    get, tensors, rope = settings.get, settings.tensors, plain_rope(settings)
    if may_be_partial:
        turned = get("rope.dimension_count", int, head_dim)
        rope["partial_rotary_factor"] = turned / max(head_dim, 1)
    else:
        settings.require("rope.dimension_count", head_dim)
    get("rope.scaling.finetuned", bool, None)
    factor = get("rope.scaling.factor", float, 0) or get("rope.scale_linear", float, 0) or 1.0
    kind = get("rope.scaling.type", str, "linear")
    kind = "none" if factor == 1 and kind == "linear" else kind
    trained = trained_context(settings)
    tables = [f"rope_factors_{length}.weight" for length in ("short", "long")]
    if "rope_freqs.weight" in tensors:
        # Llama 3's scaling is stored as its result, which is what LongRoPE takes.
        tables = ["rope_freqs.weight"] * 2
    if any(name in tensors for name in tables):
        if kind not in ("none", "longrope"):
            raise settings.refusal("rope.scaling.type", kind)
        return {
            **rope,
            **trained,
            "rope_type": "longrope",
            "short_factor": settings.read_vector(tables[0]),
            "long_factor": settings.read_vector(tables[1]),
            "attention_factor": get("rope.scaling.attn_factor", float, 1.0),
        }
    if kind == "none":
        return rope
    if kind == "linear":
        return rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise settings.refusal("rope.scaling.type", kind)
    settings.require("rope.scaling.yarn_ext_factor", 1.0)
    stated = {name: get(f"rope.scaling.{key}", t, None) for name, (key, t) in _YARN.items()}
    options = {name: value for name, value in stated.items() if value is not None}
    return rope | trained | options | {"rope_type": kind, "factor": factor}
