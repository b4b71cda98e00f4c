"""DFlash and DSpark: a few layers that guess a whole block, and attend to the target's streams."""

from edgespec.bundle.head_manifest import MAX_BLOCK_ROWS, Block, Design
from edgespec.bundle.ops import Input, Norm
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec.bundle.tensors import Matrix
from edgespec_export.heads import tables
from edgespec_export.heads.builder import HeadBuilder, Operand
from edgespec_export.heads.checkpoint import HeadCheckpoint, unsupported
from edgespec_export.heads.layer_config import LayerConfig, layer_config
from edgespec_export.heads.layers import layers_of
from edgespec_export.heads.mask_token import mask_row
from edgespec_export.heads.method import Method, Statement, off_by_one, stated_width
from edgespec_export.heads.settings import Settings
from edgespec_export.parts import Size
from edgespec_export.refusals import refusal

_OF_DFLASH_2 = ("attention_conv", "mlp_conv", "candidate_selector")
_MARKOV = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_MARKOV_VARIANTS = {"gated": "markov_head.gate_proj.weight", "rnn": "markov_head.joint_proj.weight"}


def recognises(checkpoint: HeadCheckpoint) -> bool:
    is_eagle = not checkpoint.settings.switch("use_aux_hidden_state", True)
    return checkpoint.has("hidden_norm.weight") and not is_eagle


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    settings, trainer = checkpoint.settings, _trainer(checkpoint.settings)
    if any(part in name for name in checkpoint.tensors for part in _OF_DFLASH_2):
        raise unsupported(checkpoint.name, "a DFlash 2 head")
    has_markov = checkpoint.has(_MARKOV[0])
    for kind, tensor in _MARKOV_VARIANTS.items():
        if checkpoint.has(tensor) or (has_markov and settings.get("markov_head_type") == kind):
            raise unsupported(checkpoint.name, f"a DSpark head whose markov_head_type is {kind}")
    field = "aux_hidden_state_layer_ids" if trainer == "speculators" else "target_layer_ids"
    ids = settings.layer_ids(field)
    if ids is None and trainer != "z-lab":
        raise refusal(field, ids, "it must list the target's layers that the head reads")
    ids = ids or _spread_ids(target.layers, settings.count("num_hidden_layers", most=64))
    taps = tuple(each + (trainer != "speculators") for each in ids)
    layout = f"{'DSpark' if has_markov else 'DFlash'} ({trainer})"
    return Statement(layout, Reading(taps), off_by_one(taps))


def _trainer(settings: Settings) -> str:
    if settings.get("speculators_model_type"):
        return "speculators"
    return "DeepSpec" if "DSparkModel" in settings.architectures else "z-lab"


def _spread_ids(target_layers: int, count: int) -> tuple[int, ...]:
    """z-lab's choice where a config has none."""
    if count == 1:
        return (target_layers // 2,)
    return tuple(round(1 + k * (target_layers - 4) / (count - 1)) for k in range(count))


def build(head: HeadBuilder, reading: Reading) -> Design:
    assert reading.taps
    checkpoint, settings = head.checkpoint, head.checkpoint.settings
    config = layer_config(settings, reading.rope_base)
    hidden, layers = config.hidden, layers_of(head, config)
    context = _context(head, config, reading.taps)
    for layer in layers:
        layer.fill_cache(context)
    programs = {"context": head.program()}

    embedded, unit = tables.embed(head, hidden)
    x = head.add(Input("block", hidden.length, 0, otherwise=embedded))
    x = head.scaled(x, hidden.length, settings.factor("input_embedding_scale") / unit)
    for layer in layers:
        x = layer.mlp(layer.attention([layer.normed(x)], x, _sees_ahead(settings, layer.window)))
    norm, factor = checkpoint.take("norm.weight", hidden), settings.factor("output_multiplier")
    tables.lm_head(head, x, hidden, norm, config.epsilon, factor=factor)
    programs["block"] = head.program(cache_of="context")

    # The mask's embedding comes through the buffer, which must be wide enough for it.
    spare = max(0, hidden.length - len(reading.taps) * head.target.hidden_size)
    block = _block(head, unit)
    return Design("dflash", reading.taps, programs, spare, tables.vocabulary(head), block)


def _context(head: HeadBuilder, config: LayerConfig, taps: tuple[int, ...]) -> Operand:
    target, hidden, width = head.target, config.hidden, head.target.hidden_size
    joined = Size(len(taps) * width, "the count of tapped layers")
    # z-lab reads transformers' hidden states, of which the last is normed.
    if _trainer(head.checkpoint.settings) == "z-lab" and target.layers in taps:
        values = [head.add(Input(f"tap.{k}", width, k * width)) for k in range(len(taps))]
        for k in (k for k, tap in enumerate(taps) if tap == target.layers):
            norm = Norm(values[k], f"tap.{k}.normed", width, head.final_gain(), target.epsilon)
            values[k] = head.add(norm)
        operands = [Operand(value, width) for value in values]
    else:
        operands = [Operand(head.add(Input("taps", joined.length, 0)), joined.length)]
    weight = head.checkpoint.take("fc.weight", hidden, joined)
    fused = head.linear("fc", operands, [weight], bias=head.bias("fc", hidden))
    return Operand(fused, hidden.length, head.gain("hidden_norm", hidden), config.epsilon)


def _sees_ahead(settings: Settings, window: int) -> bool:
    is_causal = bool(window) and not settings.switch("sliding_window_non_causal")
    return not settings.switch("is_causal", is_causal)


def _block(head: HeadBuilder, unit: float) -> Block:
    settings, trainer = head.checkpoint.settings, _trainer(head.checkpoint.settings)
    rows = settings.count(
        "block_size", {"z-lab": 16, "speculators": 8}.get(trainer), MAX_BLOCK_ROWS
    )
    is_dspark = trainer == "DeepSpec" or settings.get("speculators_model_type") == "dspark"
    first_slot = 0 if settings.switch("sample_from_anchor", is_dspark) else 1
    if rows <= first_slot:
        raise refusal("block_size", rows, "such a block guesses nothing")
    if (row := head.found.get("mask")) is None:
        row = head.found["mask"] = mask_row(head)
    if head.checkpoint.skip("confidence_head."):
        head.notes["Its confidence head is not used, since trees are cut by probabilities."] = None
    is_capped = settings.get("final_logit_softcapping", 0) != 0
    softcap = settings.factor("final_logit_softcapping") if is_capped else 0.0
    mask = head.store.vector("mask_embedding", row * unit)
    return Block(rows, first_slot, mask, softcap, _markov(head))


def _markov(head: HeadBuilder) -> tuple[Matrix, Matrix] | None:
    checkpoint, settings = head.checkpoint, head.checkpoint.settings
    if not (settings.get("markov_rank") or checkpoint.has(_MARKOV[0])):
        return None
    if settings.get("markov_head_type", "vanilla") != "vanilla":
        raise refusal("markov_head_type", settings.get("markov_head_type"))
    rank = Size(checkpoint.any_shape(_MARKOV[0], 2).shape[1], "markov_rank")
    if "markov" not in head.found:
        head.found["markov"] = tables.by_logit(head, _MARKOV[1], rank)
    return (
        head.store.matrix(_MARKOV[0], [tables.full_table(head, _MARKOV[0], rank)], "table"),
        head.store.matrix(_MARKOV[1], [head.found["markov"]], "table"),
    )


METHOD = Method("dflash", recognises, stated_width, read, build)
