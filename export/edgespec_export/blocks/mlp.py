"""The pre-norm SwiGLU MLP."""

from collections.abc import Sequence

from edgespec.bundle.ops import Linear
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
    width_field: str = "intermediate_size",
    bias: bool = False,
) -> Stream:
    """With only two `names`, the first holds the gate's rows and then up's."""
    model, gain = layer.model, layer.gain(NORM)
    gate, up, down = swiglu_parts(layer, names, model.size(width_field))
    widen = Linear(
        x.value,
        layer.name("gate_up"),
        model.matrix(layer.name("gate_up"), [gate, up], "gate and up", after=gain),
        norm=model.vector(layer.name("gate_up.norm"), gain),
        epsilon=x.epsilon,
        bias=layer.bias("gate_up", [gate, up], bias, "mlp_bias"),
        swiglu=True,
    )
    narrow = Linear(
        widen.output,
        layer.name("down"),
        model.matrix(layer.name("down"), [down]),
        bias=layer.bias("down", [down], bias, "mlp_bias"),
        residual=x.value,
    )
    model.add(widen, narrow)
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
