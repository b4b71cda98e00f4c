"""EAGLE and EAGLE-2: a layer that estimates the target's next final state."""

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.ops import Input, Tap
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec_export.heads import tables
from edgespec_export.heads.builder import HeadBuilder, Operand
from edgespec_export.heads.checkpoint import HeadCheckpoint, unsupported
from edgespec_export.heads.layer_config import layer_config
from edgespec_export.heads.layers import layers_of
from edgespec_export.heads.method import Method, Statement
from edgespec_export.parts import Size

_NORMS_OF_OTHERS = ("hidden_norm", "midlayer.hidden_norm", "layers.0.hidden_norm")
_NORMS_OF_MODELOPT = ("layers.0.input_layernorm", "norm", "enorm", "hnorm", *_NORMS_OF_OTHERS)


def recognises(checkpoint: HeadCheckpoint) -> bool:
    is_other = any(checkpoint.has(f"{norm}.weight") for norm in _NORMS_OF_OTHERS)
    return _is_modelopt(checkpoint) or (checkpoint.has("fc.weight") and not is_other)


def _is_modelopt(checkpoint: HeadCheckpoint) -> bool:
    return not checkpoint.settings.switch("use_aux_hidden_state", True)


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    if _is_modelopt(checkpoint) and any(checkpoint.has(f"{n}.weight") for n in _NORMS_OF_MODELOPT):
        what = "a ModelOpt head with use_aux_hidden_state false and norms that EAGLE lacks"
        raise unsupported(checkpoint.name, what)
    return Statement("EAGLE", Reading((target.layers,)))


def build(head: HeadBuilder, reading: Reading) -> Design:
    checkpoint, target = head.checkpoint, head.target
    config = layer_config(checkpoint.settings, reading.rope_base)
    hidden, width = config.hidden, config.hidden.length
    embedded = tables.embedding(head, hidden)
    # A row has either a tap or its parent's estimate, and zeros for the other.
    state = head.final_state(plus=head.add(Input("parent", width, width)))
    if checkpoint.settings.switch("bias"):
        checkpoint.take("fc.bias", hidden)
    x = head.linear(
        "fc",
        [Operand(embedded, width), Operand(state, width)],
        [checkpoint.take("fc.weight", hidden, Size(2 * width, "hidden_size"))],
        bias=head.bias("fc", hidden),
    )
    for index, layer in enumerate(layers_of(head, config)):
        x = layer.mlp(layer.attention([layer.normed(x) if index else layer.plain(x)], x))
    head.add(Tap(x, width, every_row=False))
    # The target's own logits come from such a state, with Granite's factor.
    factor = 1.0 if checkpoint.has(tables.LM_HEAD) else target.scales.logits
    tables.lm_head(head, x, hidden, factor=factor)
    programs = {"layer": head.program()}
    return Design("eagle", (target.layers,), programs, width, tables.vocabulary(head))


METHOD = Method("eagle", recognises, lambda each: each.settings.count("hidden_size"), read, build)
