"""Gemma 4's assistant: a few narrow layers that attend to the target's own keys and values."""

from typing import Any

import torch

from edgespec.bundle.head_manifest import Clusters, Design
from edgespec.bundle.ops import Input, Linear, Tap, TreeAttention
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec.errors import ExportError
from edgespec.tree import TOP_K
from edgespec_export.blocks import Stream, heads_of, rope_by_type, shared_attention
from edgespec_export.builder import Layer
from edgespec_export.config import parse_config
from edgespec_export.families.gemma4 import after_attention
from edgespec_export.heads import tables
from edgespec_export.heads.builder import HeadBuilder, Operand
from edgespec_export.heads.checkpoint import HeadCheckpoint
from edgespec_export.heads.family_layers import add_layers, family_builder
from edgespec_export.heads.fit import other_target
from edgespec_export.heads.method import Method, Statement
from edgespec_export.heads.signs import ASSISTANTS, ORDERING
from edgespec_export.multimodal import text_fields
from edgespec_export.parts import Size
from edgespec_export.refusals import refusal

_EMBEDDING = "model.embed_tokens.weight"
_ABSENT = ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp")


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    family = target.bundle.manifest.source.family
    if not family.startswith("gemma4"):
        raise other_target(checkpoint, target, "Gemma 4's caches", f"those of {family}")
    return Statement("Gemma 4's assistant", Reading((target.layers,)), has_rope=False)


def build(head: HeadBuilder, reading: Reading) -> Design:
    model = family_builder(head, _config(head.checkpoint), "model.")
    c, hidden, take = model.config, model.hidden, head.checkpoint.take
    backbone = Size(head.target.hidden_size, "backbone_hidden_size")
    width = backbone.length
    # As the target's layers get it, with Gemma's factor.
    embedded, _ = tables.embed(head, backbone)
    # A row has either a tap or its parent's output, and zeros for the other.
    state = head.final_state(plus=head.add(Input("parent", width, width)))
    joined = head.linear(
        "pre_projection",
        [Operand(embedded, width), Operand(state, width)],
        [take("pre_projection.weight", hidden, Size(2 * width, backbone.fields))],
    )
    x, positions = Stream(joined, c.rms_norm_eps, None), rope_by_type(model)
    for layer in model.layers():
        rope, source = positions[layer.kind], _source(head, layer)
        attended = shared_attention(layer, x, rope, source, bias=c.attention_bias, past_only=True)
        x = after_attention(layer, x, attended)
    add_layers(head, model)

    final = Operand(x.value, hidden.length, head.gain("model.norm", hidden), x.epsilon)
    output = head.linear("output", [final], [take("post_projection.weight", backbone, hidden)])
    head.add(Tap(output, width))
    clusters = _clusters(head, final, hidden, c.vocab_size)
    head.checkpoint.skip(_EMBEDDING)
    table = tables.LM_HEAD if head.checkpoint.has(tables.LM_HEAD) else _EMBEDDING
    tables.lm_head(head, x.value, hidden, take("model.norm.weight", hidden), x.epsilon, name=table)
    spare_width = width + (clusters.count if clusters else 0)
    programs = {"layers": head.program()}
    return Design("assistant", (head.target.layers,), programs, spare_width, clusters=clusters)


def _config(checkpoint: HeadCheckpoint) -> Any:
    top = checkpoint.settings.top
    _, config = parse_config(text_fields(top, ASSISTANTS[top["model_type"]]))
    for name in _ABSENT:
        if value := getattr(config, name, None):
            raise refusal(name, value, "an assistant cannot have that")
    return config


def _source(head: HeadBuilder, layer: Layer) -> int:
    """The target's last cache of this layer's type, which shows in the name of its RoPE."""
    attentions = [op for op in head.target.graph.operators if isinstance(op, TreeAttention)]
    sources = [i for i, op in enumerate(attentions) if op.frequencies.name == f"rope.{layer.kind}"]
    own = heads_of(layer.model, layer.kind)
    wanted = f"{own.kv_count} KV heads of {own.dim}"
    found = [f"{attentions[i].kv_heads} KV heads of {attentions[i].head_dim}" for i in sources]
    if found[-1:] != [wanted]:
        what = f"{wanted} in its {layer.kind} layers"
        raise other_target(head.checkpoint, head.target, what, found[-1] if found else "none")
    return sources[-1]


def _clusters(head: HeadBuilder, final: Operand, hidden: Size, vocab_size: int) -> Clusters | None:
    """Their scores follow the head's own state in the buffer of hidden states."""
    checkpoint, settings, width = head.checkpoint, head.checkpoint.settings, head.target.hidden_size
    if not settings.switch("use_ordered_embeddings"):
        return None
    count = settings.count("num_centroids", 2048, most=7 * width)
    chosen = settings.count("centroid_intermediate_top_k", 32, most=count)
    if vocab_size % count or chosen * (vocab_size // count) < TOP_K:
        reason = f"the {vocab_size} tokens must divide among them, and {TOP_K} must be chosen"
        raise refusal("num_centroids", count, reason)
    ordering = checkpoint.take(ORDERING, Size(vocab_size, "vocab_size")).long()
    if not ordering.sort().values.equal(torch.arange(vocab_size)):
        raise ExportError(
            f"Tensor {ORDERING} of {checkpoint.name} does not list each token once; "
            "download the checkpoint again."
        )
    rows = checkpoint.take(
        "masked_embedding.centroids.weight", Size(count, "num_centroids"), hidden
    )
    centroids = head.store.matrix("centroids", [rows], "table")
    scores = head.add(Linear(final.value, "clusters", centroids, final.gain, final.epsilon))
    head.add(Tap(scores, 2 * width))
    return Clusters(count, chosen, head.store.vector("ordering", ordering))


METHOD = Method(
    "assistant",
    lambda checkpoint: str(checkpoint.settings.top.get("model_type")) in ASSISTANTS,
    lambda checkpoint: checkpoint.settings.count("backbone_hidden_size"),
    read,
    build,
)
