"""Pre-norm, grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.bundle.ops import SharedAttention, TreeAttention
from edgespec.bundle.tensors import Tensor
from edgespec_export.blocks.heads import Heads, heads_of
from edgespec_export.blocks.projections import project_in, project_out
from edgespec_export.blocks.rope import Rope
from edgespec_export.blocks.stream import Stream
from edgespec_export.builder import Layer
from edgespec_export.parts import Part, Size

_BIAS = "attention_bias"


@dataclass(frozen=True)
class AttentionNames:
    """Below a layer."""

    norm: str = "input_layernorm"
    output: str = "self_attn.o_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"


_LLAMAS = AttentionNames()


def attention(
    layer: Layer,
    x: Stream,
    rope: Rope,
    *,
    names: AttentionNames = _LLAMAS,
    qkv: Sequence[Part] | None = None,
    bias: bool = False,
    output_bias: bool | None = None,
    qk_norm: bool = False,
    value_norm: bool = False,
    output_gate: bool = False,
    scale: float | None = None,
    residual: bool = True,
) -> Stream:
    """`qkv` gives the queries, keys and values, unless they are Llama's three tensors.

    With `output_gate`, each head's queries are followed by as many gates.
    """
    model, heads = layer.model, heads_of(layer.model, layer.kind)
    q, k, v = qkv or llama_qkv(layer, output_gate)
    halves = q.split(*[heads.dim] * 2 * heads.count) if output_gate else [q]
    # A norm would undo a factor on the queries, so there its gain takes it.
    queries = [run for head in halves[::2] for run in rope.arrange(head, scaled=not qk_norm)]
    parts = [*queries, *rope.arrange(k), v, *halves[1::2]]
    query_norm = _head_norm(layer, rope, heads, "q_norm", names.q_norm) if qk_norm else None
    key_norm = _head_norm(layer, rope, heads, "k_norm", names.k_norm) if qk_norm else None
    gain = layer.gain(names.norm)
    project = project_in(layer, "qkv", x, gain, parts, bias=(bias, _BIAS))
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
        window=_window(layer),
        value_norm=value_norm,
        output_gate=output_gate,
    )
    model.add(attend)
    model.smooth([gain], [project.weight])
    out = layer.weight(names.output, model.hidden, heads.queries)
    has_bias = (bias if output_bias is None else output_bias), _BIAS
    mix = project_out(layer, "out", attend.output, out, x if residual else None, has_bias)
    return x.at(mix.output)


def shared_attention(
    layer: Layer, x: Stream, rope: Rope, source: int, *, bias: bool, past_only: bool = False
) -> Stream:
    """Gemma 4's, over the cache of the attention with the number `source`. It adds no residual."""
    model, heads = layer.model, heads_of(layer.model, layer.kind)
    gain, window = layer.gain(_LLAMAS.norm), _window(layer)
    project = project_in(layer, "q", x, gain, llama_qkv(layer)[:1], bias=(bias, _BIAS))
    attend = SharedAttention(
        project.output,
        layer.name("attended"),
        source,
        heads.count,
        heads.kv_count,
        heads.dim,
        rope.score_factor,
        rope.frequencies,
        _head_norm(layer, rope, heads, "q_norm", _LLAMAS.q_norm),
        model.config.rms_norm_eps,
        # Such a row has no key of its own, and sees what the target's last row saw.
        window and window + past_only,
        past_only,
    )
    model.add(attend)
    model.smooth([gain], [project.weight])
    out = layer.weight(_LLAMAS.output, model.hidden, heads.queries)
    return x.at(project_out(layer, "out", attend.output, out, None, (bias, _BIAS)).output)


def llama_qkv(layer: Layer, output_gate: bool = False) -> list[Part]:
    heads = heads_of(layer.model, layer.kind)
    queries = Size(heads.queries.length * (1 + output_gate), heads.queries.fields)
    rows = {"q": queries, "k": heads.keys, "v": heads.keys}
    return [layer.weight(f"self_attn.{n}_proj", rows[n], layer.model.hidden) for n in "qkv"]


def _head_norm(layer: Layer, rope: Rope, heads: Heads, kind: str, module: str) -> Tensor:
    gain = layer.gain(module, Size(heads.dim, "head_dim"))
    return layer.model.vector(layer.name(kind), *rope.arrange(gain, scaled=kind == "q_norm"))


def _window(layer: Layer) -> int:
    """0 if no text can outgrow it."""
    model, config = layer.model, layer.model.config
    size, types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    reads_types = hasattr(type(config), "layer_types") or len(set(types or [])) <= 1
    # Where transformers ignores these fields, only texts within the window have one meaning.
    if not (reads_types and hasattr(type(config), "sliding_window")):
        model.limit_context(size if "sliding_attention" in (types or ["sliding_attention"]) else 0)
        return 0
    slides = layer.kind in (None, "sliding_attention")
    return int(size) if slides and size and size < model.blueprint.max_context else 0
