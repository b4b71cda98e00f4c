"""DECO (BlockFFN-v2) and the retrained BlockFFN-v1: Llama, with ReLU-routed experts."""

from dataclasses import replace

import numpy as np

from edgespec.bundle.ops import Linear, SparseExperts
from edgespec.bundle.tensors import Matrix, Tensor
from edgespec_export.blocks import Stream, attention, embed, gated_mlp, head, rope
from edgespec_export.blocks.mlp import NORM, swiglu_parts
from edgespec_export.builder import Builder, Layer
from edgespec_export.families.deco.config import SPELLINGS, DecoSettings, is_deco, translate
from edgespec_export.families.deco.torch_model import build_deco
from edgespec_export.family import Family
from edgespec_export.parts import Size

_WIDTH, _SHARED_WIDTH = "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"
_FIELDS_BEHIND = {
    "": "moe_layer_freq",
    "expert_gate_proj": "expert_not_gated",
    "expert_act": "expert_act_func",
    "expert_bias": "moe_router_enable_expert_bias",
    "router_norm": "router_norm_type, router_norm_fixed",
    "shared_experts": _SHARED_WIDTH,
}


def build(model: Builder) -> None:
    settings: DecoSettings = model.config.deco
    x, positions = embed(model), rope(model)
    for layer in model.layers():
        for module, fields in _FIELDS_BEHIND.items():
            layer.explain(f"mlp.{module}", fields)
        x = attention(layer, x, positions)
        is_sparse = layer.index in settings.sparse_layers
        x = _experts(layer, x, settings) if is_sparse else gated_mlp(layer, x)
    head(model, x)


def _experts(layer: Layer, x: Stream, s: DecoSettings) -> Stream:
    model, name, gain = layer.model, layer.name("experts"), layer.gain(NORM)
    norm = model.vector(f"{name}.norm", gain)
    up, activation_norm = _up(layer, s), None
    if s.normalises_activations:
        inner_gain = layer.weight("mlp.expert_act.rms_norm", Size(s.width, _WIDTH))
        activation_norm = model.vector(f"{name}.activation_norm", inner_gain)
    shared = _shared_expert(layer, x, norm, s.shared_width) if s.shared_width else []
    activated = [range(e, e + s.width) for e in range(0, up.outputs, up.outputs // s.experts)]
    router = model.matrix(
        f"{name}.router",
        [layer.weight("mlp.moe_router", Size(s.experts, "num_experts"), model.hidden)],
        "router",
        after=gain,
        mean_of=(up, activated) if s.subtracts_mean else None,
    )
    routed = SparseExperts(
        x.value,
        layer.name("down"),
        s.experts,
        router,
        up,
        _down(layer, s),
        normalise_gates=s.normalises_gates,
        gate_scales=_gate_scales(layer, s),
        activation_norm=activation_norm,
        norm=norm,
        epsilon=x.epsilon,
        residual=shared[-1].output if shared else x.value,
    )
    model.add(*shared, routed)
    model.smooth([gain], [router, up, *(op.weight for op in shared[:1])])
    return x.at(routed.output)


def _all_widths(s: DecoSettings) -> Size:
    return Size(s.experts * s.width, f"num_experts, {_WIDTH}")


def _up(layer: Layer, s: DecoSettings) -> Matrix:
    modules = ["mlp.expert_gate_proj"] * s.is_gated + ["mlp.expert_up_proj"]
    stored = [layer.weight(module, _all_widths(s), layer.model.hidden) for module in modules]
    parts = [whole.narrow(e * s.width, s.width) for e in range(s.experts) for whole in stored]
    return layer.model.matrix(layer.name("experts.up"), parts, "experts", after=layer.gain(NORM))


def _down(layer: Layer, s: DecoSettings) -> Matrix:
    """As stored, an expert is a run of columns."""
    hidden = layer.model.hidden
    part = replace(
        layer.weight("mlp.expert_down_proj", hidden, _all_widths(s)),
        rows=range(s.experts * hidden.length),
        view=lambda stored: stored.unflatten(1, (s.experts, -1)).transpose(0, 1).flatten(0, 1),
    )
    return layer.model.matrix(layer.name("experts.down"), [part], "experts", inputs=s.width)


def _gate_scales(layer: Layer, s: DecoSettings) -> Tensor:
    name = layer.name("experts.gate_scales")
    part = layer.weight("mlp.router_norm", Size(s.stored_scales, "num_experts, router_norm_scalar"))
    if s.has_unused_scales:
        layer.model.skip(part.name)
    if not s.stored_scales:
        return layer.model.constant(name, np.full(s.experts, s.fixed_scale, np.float32))
    for_each = replace(part, rows=range(s.experts), view=lambda stored: stored.expand(s.experts))
    return layer.model.vector(name, for_each)


def _shared_expert(layer: Layer, x: Stream, norm: Tensor, width: int) -> list[Linear]:
    inner, output = layer.name("shared.gate_up"), layer.name("shared.down")
    names = [f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")]
    gate, up, down = swiglu_parts(layer, names, Size(width, _SHARED_WIDTH))
    widening = layer.model.matrix(inner, [gate, up], after=layer.gain(NORM))
    return [
        Linear(x.value, inner, widening, norm, x.epsilon, swiglu=True),
        Linear(inner, output, layer.model.matrix(output, [down]), residual=x.value),
    ]


FAMILIES = [
    Family(
        "deco",
        build,
        load_original=build_deco,
        recognises=is_deco,
        translate=translate,
        spellings=SPELLINGS,
    )
]
