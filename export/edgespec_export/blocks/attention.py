"""Pre-norm, grouped-query attention."""

from collections.abc import Sequence

from edgespec.bundle.ops import Linear, TreeAttention
from edgespec.bundle.tensors import Tensor
from edgespec_export.blocks.heads import heads_of
from edgespec_export.blocks.rope import Rope
from edgespec_export.blocks.stream import Stream
from edgespec_export.builder import Layer
from edgespec_export.parts import Part, Size


def attention(
    layer: Layer,
    x: Stream,
    rope: Rope,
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
    q, k, v = qkv or [layer.weight(f"self_attn.{n}_proj", rows[n], model.hidden) for n in "qkv"]
    # A norm would undo a factor on the queries, so there its gain takes it.
    parts = [*rope.arrange(q, scaled=not qk_norm), *rope.arrange(k), v]

    def head_norm(name: str) -> Tensor:
        gain = layer.weight(f"self_attn.{name}", Size(heads.dim, "head_dim"))
        return model.vector(layer.name(name), *rope.arrange(gain, scaled=name == "q_norm"))

    query_norm, key_norm = map(head_norm, ["q_norm", "k_norm"]) if qk_norm else (None, None)
    gain = layer.gain("input_layernorm")
    out = layer.weight("self_attn.o_proj", model.hidden, heads.queries)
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
        scale=(heads.dim**-0.5 if scale is None else scale) * rope.score_factor,
        frequencies=rope.frequencies,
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
