"""The matrix multiplications with which a block begins and ends."""

from collections.abc import Sequence

from edgespec.bundle.ops import Linear, Norm
from edgespec_export.blocks.stream import Stream
from edgespec_export.builder import Layer
from edgespec_export.parts import Part
from edgespec_export.quantise import Role

#: Whether there is one, and the field of the config that says so.
Bias = tuple[bool, str]

NO_BIAS = False, "model_type"


def project_in(
    layer: Layer,
    kind: str,
    x: Stream,
    gain: Part,
    parts: Sequence[Part],
    role: Role = "other",
    *,
    bias: Bias = NO_BIAS,
    gelu: bool = False,
) -> Linear:
    """Of the normed stream. With the role "gate and up", the activation follows."""
    model, name = layer.model, layer.name(kind)
    op = Linear(
        x.value,
        name,
        model.matrix(name, parts, role, after=gain),
        norm=model.vector(f"{name}.norm", gain),
        epsilon=x.epsilon,
        bias=layer.bias(kind, parts, *bias),
        swiglu=role == "gate and up",
        gelu=gelu,
    )
    model.add(op)
    return op


def project_out(
    layer: Layer, kind: str, value: str, part: Part, residual: Stream | None, bias: Bias = NO_BIAS
) -> Linear:
    op = Linear(
        value,
        layer.name(kind),
        layer.model.matrix(layer.name(kind), [part]),
        bias=layer.bias(kind, [part], *bias),
        residual=residual.value if residual else None,
    )
    layer.model.add(op)
    return op


def post_norm(
    layer: Layer, branch: Stream, norm: str, residual: Stream | None, scale: float = 1.0
) -> Stream:
    """The norm of a block's output, plus the residual. `scale` multiplies the sum."""
    model, name = layer.model, layer.name(norm)
    op = Norm(
        branch.value,
        name,
        model.hidden.length,
        model.vector(f"{name}.gain", layer.gain(norm)),
        branch.epsilon,
        scale,
        residual.value if residual else None,
        residual_scale=scale,
    )
    model.add(op)
    return branch.at(name)
