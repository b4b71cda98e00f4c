"""Pre-norm, grouped-query attention."""

from collections.abc import Sequence

from edgespec.bundle.ops import Linear, TreeAttention
from edgespec.bundle.tensors import Tensor
from edgespec_export.blocks.heads import heads_of
from edgespec_export.blocks.stream import Stream
from edgespec_export.builder import Layer
from edgespec_export.parts import Part, Size


def attention(
    layer: Layer,
    x: Stream,
    rope: Tensor,
    *,
    qkv: Sequence[Part] | None = None,
    bias: bool = False,
    output_bias: bool | None = None,
    qk_norm: bool = False,
    scale: float | None = None,
) -> Stream:
    """`qkv` gives the queries, keys and values, unless they are Llama's three tensors."""
    model, heads = layer.model, heads_of(layer.model)
    # A sliding window changes nothing until a text is longer, so no longer one is allowed.
    model.limit_context(getattr(model.config, "sliding_window", None))
    rows = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
    parts = qkv or [layer.weight(f"self_attn.{n}_proj", rows[n], model.hidden) for n in "qkv"]
    head = Size(heads.dim, "head_dim")
    query_norm, key_norm = (
        model.vector(layer.name(norm), layer.weight(f"self_attn.{norm}", head)) if qk_norm else None
        for norm in ("q_norm", "k_norm")
    )
    gain, out = (
        layer.gain("input_layernorm"),
        layer.weight("self_attn.o_proj", model.hidden, heads.queries),
    )
    project = Linear(
        x.value,
        layer.name("qkv"),
        model.matrix(layer.name("qkv"), parts, after=gain),
        norm=model.vector(layer.name("qkv.norm"), gain),
        epsilon=x.epsilon,
        bias=layer.bias("qkv", parts, bias, "attention_bias"),
    )
    attend = TreeAttention(
        project.output,
        layer.name("attended"),
        heads.count,
        heads.kv_count,
        heads.dim,
        scale=heads.dim**-0.5 if scale is None else scale,
        frequencies=rope,
        query_norm=query_norm,
        key_norm=key_norm,
        epsilon=model.config.rms_norm_eps,
    )
    has_output_bias = bias if output_bias is None else output_bias
    mix = Linear(
        attend.output,
        layer.name("out"),
        model.matrix(layer.name("out"), [out]),
        bias=layer.bias("out", [out], has_output_bias, "attention_bias"),
        residual=x.value,
    )
    model.add(project, attend, mix)
    model.smooth([gain], [project.weight])
    return x.at(mix.output)
