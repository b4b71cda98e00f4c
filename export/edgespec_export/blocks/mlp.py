"""The pre-norm MLP, with SwiGLU or GeGLU."""

from collections.abc import Sequence

from edgespec_export.blocks.projections import project_in, project_out
from edgespec_export.blocks.stream import Stream
from edgespec_export.builder import Layer
from edgespec_export.parts import Part, Size
from edgespec_export.refusals import require_count

NORM = "post_attention_layernorm"


def gated_mlp(
    layer: Layer,
    x: Stream,
    *,
    names: Sequence[str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    norm: str = NORM,
    width: Size | None = None,
    bias: bool = False,
    gelu: bool = False,
    residual: bool = True,
) -> Stream:
    """With only two `names`, the first holds the gate's rows and then up's."""
    model, gain, has_bias = layer.model, layer.gain(norm), (bias, "mlp_bias")
    gate, up, down = swiglu_parts(layer, names, width or model.size("intermediate_size"))
    parts = [gate, up]
    widen = project_in(layer, "gate_up", x, gain, parts, "gate and up", bias=has_bias, gelu=gelu)
    narrow = project_out(layer, "down", widen.output, down, x if residual else None, has_bias)
    model.smooth([gain], [widen.weight])
    model.smooth([up, up.bias], [narrow.weight])
    return x.at(narrow.output)


def swiglu_parts(layer: Layer, names: Sequence[str], width: Size) -> list[Part]:
    """Gate, up and down."""
    *widening, down = names
    require_count(width.fields, width.length)
    hidden = layer.model.hidden
    if len(widening) == 1:
        both = layer.weight(widening[0], Size(2 * width.length, width.fields), hidden)
        parts = both.split(width.length, width.length)
    else:
        parts = [layer.weight(name, width, hidden) for name in widening]
    return [*parts, layer.weight(down, hidden, width)]
