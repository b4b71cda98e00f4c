"""Layers that keep a state of fixed size in place of keys and values."""

from dataclasses import replace

import torch

from edgespec.bundle.ops import TreeConvolution, TreeDeltaNet
from edgespec.bundle.ops.tree_convolution import MAX_TAPS
from edgespec.bundle.ops.tree_delta_net import MAX_STATE_DIM, STATE_DIM_MULTIPLE
from edgespec_export.blocks.projections import project_in, project_out
from edgespec_export.blocks.stream import Stream
from edgespec_export.builder import Builder, Layer
from edgespec_export.parts import Part, Size
from edgespec_export.refusals import refusal


def short_convolution(layer: Layer, x: Stream) -> Stream:
    """LFM2's."""
    model, gain = layer.model, layer.gain("operator_norm")
    hidden, bias = model.hidden, (model.config.conv_bias, "conv_bias")
    widening = layer.weight("conv.in_proj", Size(3 * hidden.length, hidden.fields), hidden)
    project = project_in(layer, "bcz", x, gain, [widening], bias=bias)
    taps = _taps(layer, "conv.conv", hidden, "conv_L_cache")
    convolve = TreeConvolution(
        project.output,
        layer.name("convolved"),
        hidden.length,
        taps.shape[-1],
        model.vector(layer.name("taps"), taps),
        layer.bias("taps", [Part.whole(taps.name, hidden)], *bias),
        gated=True,
    )
    model.add(convolve)
    narrowing = layer.weight("conv.out_proj", hidden, hidden)
    mix = project_out(layer, "out", convolve.output, narrowing, x, bias)
    c = widening.narrow(hidden.length, hidden.length)
    model.smooth([gain], [project.weight])
    model.smooth([c, c.bias], [mix.weight])
    return x.at(mix.output)


def delta_net(layer: Layer, x: Stream) -> Stream:
    """Qwen3.5's."""
    model, gain = layer.model, layer.gain("input_layernorm")
    key_heads, heads = (model.count(f"linear_num_{n}_heads", 1024) for n in ("key", "value"))
    key_dim, value_dim = (_state_dim(model, f"linear_{n}_head_dim") for n in ("key", "value"))
    if heads.length % key_heads.length:
        reason = f"that does not divide the {heads.length} value heads"
        raise refusal(key_heads.fields, key_heads.length, reason)
    values = Size(heads.length * value_dim.length, f"{heads.fields} and {value_dim.fields}")
    qkv = Size(2 * key_heads.length * key_dim.length + values.length, "the linear_* sizes")

    def rows(module: str, size: Size) -> Part:
        return layer.weight(f"linear_attn.in_proj_{module}", size, model.hidden)

    def per_head(name: str) -> Part:
        return Part.whole(f"{layer.prefix}linear_attn.{name}", heads)

    project = project_in(layer, "qkvz", x, gain, [rows("qkv", qkv), rows("z", values)])
    taps = _taps(layer, "linear_attn.conv1d", qkv, "linear_conv_kernel_dim")
    weight = model.vector(layer.name("taps"), taps)
    convolve = TreeConvolution(
        project.output, layer.name("convolved"), qkv.length, taps.shape[-1], weight
    )
    model.add(convolve)
    # They are tiny, and an error in the decay grows with every token.
    rates = project_in(layer, "rates", x, gain, [rows("b", heads), rows("a", heads)], "router")
    recur = TreeDeltaNet(
        convolve.output,
        project.output,
        rates.output,
        layer.name("recalled"),
        key_heads.length,
        heads.length,
        key_dim.length,
        value_dim.length,
        model.vector(layer.name("decay"), per_head("A_log").through(torch.exp).times(-1)),
        model.vector(layer.name("rate_bias"), per_head("dt_bias")),
        # Unlike the family's other gains, it is stored as it is.
        model.vector(layer.name("recalled.norm"), layer.weight("linear_attn.norm", value_dim)),
        model.config.rms_norm_eps,
    )
    model.add(recur)
    model.smooth([gain], [project.weight, rates.weight])
    out = layer.weight("linear_attn.out_proj", model.hidden, values)
    return x.at(project_out(layer, "out", recur.output, out, x).output)


def _taps(layer: Layer, module: str, width: Size, field: str) -> Part:
    """From [width, 1, taps] to one tap after another."""
    count = layer.model.count(field)
    if not 2 <= count.length <= MAX_TAPS:
        raise refusal(field, count.length, f"it must be from 2 to {MAX_TAPS}")
    stored = layer.weight(module, width, Size(1, "model_type"), count)
    return replace(stored, rows=range(count.length * width.length), view=_by_tap)


def _by_tap(stored: torch.Tensor) -> torch.Tensor:
    return stored[:, 0].T.flatten()


def _state_dim(model: Builder, field: str) -> Size:
    size = model.count(field, MAX_STATE_DIM)
    if size.length % STATE_DIM_MULTIPLE:
        raise refusal(field, size.length, f"it must be a multiple of {STATE_DIM_MULTIPLE}")
    return size
