"""The methods by name, and a head of each for a target."""

from collections.abc import Sequence

import numpy as np
import torch

from edgespec.bundle.target import Target
from edgespec.errors import OptionError
from edgespec_export.training.batches import Example
from edgespec_export.training.cats import Cats
from edgespec_export.training.eagle import Eagle
from edgespec_export.training.eagle3 import Eagle3
from edgespec_export.training.head import Frozen, Head
from edgespec_export.training.kangaroo import Kangaroo
from edgespec_export.training.layers import Shape
from edgespec_export.training.medusa import Medusa

METHODS: dict[str, type[Head]] = {
    "eagle3": Eagle3,
    "eagle": Eagle,
    "medusa": Medusa,
    "kangaroo": Kangaroo,
    "cats": Cats,
}

#: Each by whether training runs on a GPU.
BATCH_ROWS = {False: 1024, True: 4096}
_VOCABULARY = {False: 8192, True: 32_000}


def taps_for(method: str, target: Target) -> tuple[int, ...]:
    """With the teacher's."""
    kind = METHODS[method]
    if target.layers < kind.least_layers:
        raise OptionError(
            f"The method {method} needs a model of {kind.least_layers} layers or more, and "
            f"{target.name} has {target.layers}; choose another --method."
        )
    if kind in (Kangaroo, Cats):
        target.require_lendable(f"The method {method}", max(kind.taps(target.layers)))
    return tuple(sorted({*kind.taps(target.layers), target.layers}))


def choose_vocabulary(target: Target, examples: Sequence[Example], on_gpu: bool) -> list[int]:
    """The commonest tokens of the answers. Among equals, a tokenizer's lower ids are commoner."""
    distinct = {example.start: example for example in examples}.values()
    answers = np.concatenate([e.tokens[e.prompt_tokens :] for e in distinct])
    counts = np.bincount(answers, minlength=target.vocab_size)
    counts[[i for i in target.bundle.manifest.end_ids if i < len(counts)]] = len(answers)
    return sorted(np.argsort(-counts, kind="stable")[: _VOCABULARY[on_gpu]].tolist())


def make_head(method: str, target: Target, vocabulary: list[int], device: torch.device) -> Head:
    parts = (
        target.embedding(),
        target.final_gain(),
        np.array(vocabulary),
        target.head_weights()[vocabulary] * np.float32(target.scales.logits),
    )
    embedding, gain, ids, rows = (torch.from_numpy(part).to(device) for part in parts)
    frozen = Frozen(_shape_of(target), embedding, gain, ids, rows, target.soft_cap)
    head: Head = METHODS[method](frozen).to(device)
    return head


def head_bytes(method: str, target: Target, on_gpu: bool) -> tuple[int, int]:
    """Estimates: of the memory that training takes, and of the files that it writes."""
    shape, size = _shape_of(target), min(_VOCABULARY[on_gpu], target.vocab_size)
    with torch.device("meta"):
        rows = torch.empty(size, shape.hidden)
        head = METHODS[method](Frozen(shape, rows, rows[0], torch.arange(size), rows))
        weights = sum(parameter.numel() for parameter in head.parameters())
        stored = sum(tensor.numel() for tensor in head.tensors().values())
    # Weights, gradients, momenta and casts; the target's two tables; what four steps keep per row.
    floats = 5 * weights + 2 * (shape.vocab_size + size) * shape.hidden
    # Batches differ in size, which leaves the heap about six times as large as one needs.
    floats += 6 * BATCH_ROWS[on_gpu] * 4 * (2 * size + 4 * shape.mlp + 32 * shape.hidden)
    # A saved state and the one that replaces it, the checkpoint, and the head.
    return 4 * floats, 4 * (4 * weights + 2 * stored)


def _shape_of(target: Target) -> Shape:
    attention = target.attention
    return Shape(
        layers=target.layers,
        vocab_size=target.vocab_size,
        hidden=target.hidden_size,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        mlp=target.mlp_width or 3 * target.hidden_size,
        epsilon=target.epsilon,
        max_context=target.bundle.manifest.sizes.max_context,
    )
