"""Medusa: for each depth, residual blocks and an LM head on the target's final state."""

import itertools

import torch

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec.errors import ExportError
from edgespec_export.heads import tables
from edgespec_export.heads.builder import HeadBuilder, Operand
from edgespec_export.heads.checkpoint import HeadCheckpoint
from edgespec_export.heads.method import Method, Statement
from edgespec_export.parts import Size

_FIRST = "0.0.linear.weight"
_MOST_HEADS = 63


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    return Statement("Medusa", Reading((target.layers,)), has_rope=False)


def build(head: HeadBuilder, reading: Reading) -> Design:
    checkpoint, settings = head.checkpoint, head.checkpoint.settings
    hidden = Size(head.target.hidden_size, "hidden_size")
    blocks = settings.count("medusa_num_layers", 1, most=64)
    # A config may ask for fewer heads than were trained.
    stored = next(k for k in itertools.count() if not checkpoint.has(f"{k}.0.linear.weight"))
    count = max(min(stored, _MOST_HEADS), settings.count("medusa_num_heads", 1, _MOST_HEADS))
    programs = {}
    for k in range(count):
        x = head.final_state()
        for block in range(blocks):
            x = _residual_block(head, f"{k}.{block}.linear", x, hidden)
        name = f"{k}.{blocks}.weight"
        checkpoint.any_shape(name, 2)
        tables.lm_head(head, x, hidden, name=name)
        programs[str(k)] = head.program()
    if len({checkpoint.tensors[f"{k}.{blocks}.weight"].shape for k in range(count)}) > 1:
        raise ExportError(
            f"The LM heads of {checkpoint.name} differ in size; download the checkpoint again."
        )
    vocabulary = tables.vocabulary(head, f"0.{blocks}.weight")
    return Design("medusa", (head.target.layers,), programs, vocabulary=vocabulary)


def _residual_block(head: HeadBuilder, module: str, x: str, hidden: Size) -> str:
    """x + silu(Ax + b), as a SwiGLU whose other half is always 1."""
    weight = head.checkpoint.take(f"{module}.weight", hidden, hidden)
    bias = head.checkpoint.take(f"{module}.bias", hidden)
    return head.linear(
        module,
        [Operand(x, hidden.length)],
        [weight, torch.zeros(()).expand(weight.shape)],
        bias=head.store.vector(f"{module}.bias", bias, torch.ones(hidden.length)),
        residual=x,
        swiglu=True,
    )


METHOD = Method(
    "medusa",
    lambda checkpoint: checkpoint.has(_FIRST),
    lambda checkpoint: checkpoint.any_shape(_FIRST, 2).shape[1],
    read,
    build,
)
