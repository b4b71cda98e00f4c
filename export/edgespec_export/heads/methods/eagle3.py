"""EAGLE-3: a layer on several of the target's streams, whose output its children take instead."""

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.ops import Input, Norm, Tap
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec_export.heads import tables
from edgespec_export.heads.builder import HeadBuilder, Operand
from edgespec_export.heads.checkpoint import HeadCheckpoint, unsupported
from edgespec_export.heads.layer_config import LayerConfig, layer_config
from edgespec_export.heads.layers import Layer, layers_of
from edgespec_export.heads.method import Method, Statement, off_by_one, stated_width
from edgespec_export.parts import Size
from edgespec_export.refusals import refusal

_IDS = "eagle_aux_hidden_state_layer_ids"
# ModelOpt's variants, with the values that it exports for a plain head.
_NEUTRAL = {"use_mtp_layernorm": False, "parallel_draft_step": 1, "use_last_layernorm": True}


def recognises(checkpoint: HeadCheckpoint) -> bool:
    has_norm = any(checkpoint.has(f"{p}.hidden_norm.weight") for p in ("midlayer", "layers.0"))
    return has_norm and checkpoint.settings.switch("use_aux_hidden_state", True)


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    settings = checkpoint.settings
    for name, neutral in _NEUTRAL.items():
        if settings.get(name, neutral) != neutral:
            raise refusal(name, settings.get(name))
    if checkpoint.has("fc.bias"):
        raise unsupported(checkpoint.name, "an EAGLE-3 head with a bias in fc")
    trainer, field, step = _layout(checkpoint)
    ids = settings.layer_ids(field)
    usual = 2, target.layers // 2, target.layers - 3
    taps = tuple(each + step for each in ids) if ids else usual
    reading = Reading(taps, settings.switch("norm_output"))
    return Statement(f"EAGLE-3 ({trainer})", reading, off_by_one(taps))


def _layout(checkpoint: HeadCheckpoint) -> tuple[str, str, int]:
    """Its trainer, the field of its layers' ids, and what makes a tap of an id."""
    settings = checkpoint.settings
    if settings.get("speculators_model_type"):
        return "speculators", _IDS, 0
    if "Qwen3Eagle3Model" in settings.architectures:
        return "DeepSpec", "target_layer_ids", 1
    if "LlamaForCausalLMEagle3" in settings.architectures:
        is_specforge = checkpoint.has("midlayer.hidden_norm.weight")
        return "SpecForge" if is_specforge else "ModelOpt", _IDS, 1
    is_angelslim = "Eagle3LlamaForCausalLM" in settings.architectures
    return "AngelSlim" if is_angelslim else "SafeAILab", _IDS, 1


def build(head: HeadBuilder, reading: Reading) -> Design:
    assert reading.taps
    config = layer_config(head.checkpoint.settings, reading.rope_base)
    hidden, column = config.hidden, len(reading.taps) * head.target.hidden_size
    embedded = tables.embedding(head, hidden)
    # A row has either taps or its parent's output, and zeros for the other.
    x = _fuse(head, config, len(reading.taps), head.add(Input("parent", hidden.length, column)))
    for index, layer in enumerate(layers_of(head, config)):
        # In DeepSpec's heads, every layer reads the embedding.
        if index == 0 or layer.has_norm("hidden_norm"):
            x = _attend_with_embedding(layer, embedded, x)
        else:
            x = layer.attention([layer.normed(x)], x)
        x = layer.mlp(x)
    output = x
    if reading.norm_output:
        gain = head.gain("norm", hidden)
        output = head.add(Norm(x, "output", hidden.length, gain, config.epsilon))
    head.add(Tap(output, column, every_row=False))
    tables.lm_head(head, x, hidden, head.checkpoint.take("norm.weight", hidden), config.epsilon)
    programs = {"layer": head.program()}
    return Design("eagle3", reading.taps, programs, hidden.length, tables.vocabulary(head))


def _fuse(head: HeadBuilder, config: LayerConfig, count: int, parent: str) -> str:
    checkpoint, settings, width = head.checkpoint, head.checkpoint.settings, head.target.hidden_size
    joined = Size(count * width, "the count of tapped layers")
    weight = checkpoint.take("fc.weight", config.hidden, joined)
    norms_all = settings.switch("norm_before_fc") or checkpoint.has("input_norm.weight")
    if settings.switch("fc_norm") or checkpoint.has("fc_norm.0.weight"):
        if norms_all:
            raise unsupported(checkpoint.name, "a head with both norm_before_fc and fc_norm")
        operands = [
            Operand(
                head.add(Input(f"tap.{k}", width, k * width)),
                width,
                head.gain(f"fc_norm.{k}", Size(width, "target_hidden_size")),
                config.epsilon,
            )
            for k in range(count)
        ]
    else:
        gain = head.gain("input_norm", joined) if norms_all else None
        taps = head.add(Input("taps", joined.length, 0))
        operands = [Operand(taps, joined.length, gain, config.epsilon)]
    if operands[0].gain and not config.epsilon:
        raise refusal("rms_norm_eps", 0, "a norm before fc needs one above 0")
    return head.linear("fc", operands, [weight], residual=parent)


def _attend_with_embedding(layer: Layer, embedded: str, x: str) -> str:
    head, state = layer.head, layer.normed(x, "hidden_norm")
    if head.checkpoint.settings.switch("norm_before_residual"):
        x = head.add(Norm(x, head.name("normed"), state.width, state.gain, state.epsilon))
        state = layer.plain(x)
    return layer.attention([layer.normed(embedded), state], x)


METHOD = Method("eagle3", recognises, stated_width, read, build)
