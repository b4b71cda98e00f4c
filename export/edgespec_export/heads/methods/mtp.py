"""Qwen3.5's MTP head: as EAGLE, with a norm on each input, and one of the family's own layers."""

import copy

import torch

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.ops import Input, Norm, Tap
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec_export.blocks import Stream
from edgespec_export.builder import Layer
from edgespec_export.config import parse_config, pop_quantisation
from edgespec_export.families.qwen3_5 import feed_forward, gated_attention, text_rope
from edgespec_export.heads import tables
from edgespec_export.heads.builder import HeadBuilder, Operand
from edgespec_export.heads.checkpoint import HeadCheckpoint
from edgespec_export.heads.family_layers import add_layers, family_builder
from edgespec_export.heads.method import Method, Statement
from edgespec_export.heads.signs import MTP_PREFIX, states_mtp
from edgespec_export.parts import Size
from edgespec_export.refusals import refusal


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    if (count := checkpoint.settings.get("mtp_num_hidden_layers")) != 1:
        raise refusal("mtp_num_hidden_layers", count)
    # Engines disagree on whether it reads states before their final norm, or after it.
    return Statement("Qwen3.5's MTP head", Reading((target.layers,), True), has_rope=False)


def build(head: HeadBuilder, reading: Reading) -> Design:
    # Its own tensors are floats, however the model's are stored.
    fields = copy.deepcopy(dict(head.checkpoint.settings.top))
    pop_quantisation(fields)
    _, config = parse_config(fields)
    config.layer_types = ["full_attention"] * config.num_hidden_layers
    model = family_builder(head, config, MTP_PREFIX)
    model.has_centred_gains = True
    hidden, width, epsilon = model.hidden, model.hidden.length, config.rms_norm_eps

    def gain(norm: str) -> torch.Tensor:
        return head.checkpoint.take(f"{MTP_PREFIX}{norm}.weight", hidden).float() + 1

    def normed(value: str, norm: str) -> Operand:
        return Operand(value, width, head.store.vector(norm, gain(norm)), epsilon)

    embedded = tables.embedding(head, hidden)
    # A row has either a tap or its parent's output, and zeros for the other.
    parent = head.add(Input("parent", width, width))
    if reading.norm_output:
        state = head.final_state(plus=parent)
    else:
        state = head.add(Norm(head.add(Input("tap", width, 0)), "state", width, residual=parent))
    joined = head.linear(
        "fc",
        [normed(embedded, "pre_fc_norm_embedding"), normed(state, "pre_fc_norm_hidden")],
        [head.checkpoint.take(f"{MTP_PREFIX}fc.weight", hidden, Size(2 * width, "hidden_size"))],
    )
    layer = Layer(model, 0, f"{MTP_PREFIX}layers.0.")
    x = feed_forward(layer, gated_attention(layer, Stream(joined, epsilon, None), text_rope(model)))
    add_layers(head, model)
    output = x.value
    if reading.norm_output:
        output = head.add(Norm(output, "output", width, normed(output, "norm").gain, epsilon))
    head.add(Tap(output, width, every_row=False))
    tables.lm_head(head, x.value, hidden, gain("norm"), epsilon)
    return Design("mtp", (head.target.layers,), {"layer": head.program()}, width)


METHOD = Method(
    "mtp",
    lambda checkpoint: states_mtp(checkpoint.settings.top),
    lambda checkpoint: checkpoint.settings.count("hidden_size"),
    read,
    build,
)
