"""A mixture whose router picks a fixed number of SwiGLU experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from edgespec.bundle.ops import MAX_EXPERTS, SparseExperts
from edgespec_export.blocks.mlp import NORM
from edgespec_export.blocks.stream import Stream
from edgespec_export.builder import Layer
from edgespec_export.parts import Part, Size
from edgespec_export.refusals import require_count


@dataclass(frozen=True)
class ExpertNames:
    """Below a layer. A name with `{}` is one tensor per expert, and any other holds them all."""

    router: str
    #: Gate and up, apart or as one.
    up: tuple[str, ...]
    down: str


#: As transformers holds them in memory, and as it can save them.
STACKED = ExpertNames("mlp.gate.weight", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj")


def top_k_experts(
    layer: Layer,
    x: Stream,
    forms: Sequence[ExpertNames],
    *,
    count_field: str = "num_local_experts",
    width_field: str = "intermediate_size",
    normalise_gates: bool = True,
) -> Stream:
    """`forms` are those in which a checkpoint may come, the usual one first."""
    model, name, gain = layer.model, layer.name("experts"), layer.gain(NORM)
    count, width = model.size(count_field), model.size(width_field)
    require_count(count_field, count.length, MAX_EXPERTS)
    require_count(width_field, width.length)
    top_k = require_count("num_experts_per_tok", model.config.num_experts_per_tok, count.length)
    form = next((f for f in forms if model.has(layer.prefix + f.down.format(0))), forms[0])
    layer.explain(form.down.split("{}")[0], count_field)

    def parts(names: tuple[str, ...], rows: Size, inputs: Size) -> list[Part]:
        if "{}" in names[0]:
            every = (name.format(expert) for expert in range(count.length) for name in names)
            return [Part.whole(layer.prefix + name, rows, inputs) for name in every]
        sizes, all_rows = (count, rows, inputs), range(count.length * rows.length)
        return [Part(layer.prefix + names[0], sizes, all_rows, view=_one_after_another)]

    norm = model.vector(f"{name}.norm", gain)
    router = Part.whole(layer.prefix + form.router, count, model.hidden)
    up = parts(form.up, Size(2 * width.length // len(form.up), width_field), model.hidden)
    experts = SparseExperts(
        x.value,
        layer.name("down"),
        count.length,
        router=model.matrix(f"{name}.router", [router], "router", after=gain),
        up=model.matrix(f"{name}.up", up, "experts", after=gain),
        down=model.matrix(f"{name}.down", parts((form.down,), model.hidden, width), "experts"),
        top_k=top_k,
        normalise_gates=normalise_gates,
        norm=norm,
        epsilon=x.epsilon,
        residual=x.value,
    )
    model.add(experts)
    model.smooth([gain], [experts.router, experts.up])
    return x.at(experts.output)


def _one_after_another(stacked: torch.Tensor) -> torch.Tensor:
    return stacked.flatten(0, 1)
