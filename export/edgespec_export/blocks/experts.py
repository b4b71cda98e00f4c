"""A mixture whose router picks a fixed number of gated experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from edgespec.bundle.ops import MAX_EXPERTS, SparseExperts
from edgespec.bundle.tensors import Matrix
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


@dataclass(frozen=True)
class Routing:
    """Where it is not Mixtral's."""

    #: Of the norm that the router and the experts read.
    gain: Part
    #: From the router's stored rows to those that it needs after that norm.
    router: Callable[[Part], Part] = lambda stored: stored
    gate_scales: Part | None = None


def top_k_experts(
    layer: Layer,
    x: Stream,
    forms: Sequence[ExpertNames],
    *,
    count_field: str = "num_local_experts",
    width_field: str = "intermediate_size",
    top_k_field: str = "num_experts_per_tok",
    normalise_gates: bool = True,
    routing: Routing | None = None,
    gelu: bool = False,
    residual: Stream | bool = True,
    beside: Sequence[Matrix] = (),
) -> Stream:
    """`forms` are those in which a checkpoint may come, the usual one first.

    `residual` may be another stream than `x`. The matrices `beside` them read the same norm.
    """
    routing = routing or Routing(layer.gain(NORM))
    model, name, gain = layer.model, layer.name("experts"), routing.gain
    added, scales = x if residual is True else residual, routing.gate_scales
    count, width = model.size(count_field), model.size(width_field)
    require_count(count_field, count.length, MAX_EXPERTS)
    require_count(width_field, width.length)
    top_k = model.count(top_k_field, count.length).length
    form = next((f for f in forms if model.has(layer.prefix + f.down.format(0))), forms[0])
    layer.explain(form.down.split("{}")[0], count_field)

    def parts(names: tuple[str, ...], rows: Size, inputs: Size) -> list[Part]:
        if "{}" in names[0]:
            every = (name.format(expert) for expert in range(count.length) for name in names)
            return [Part.whole(layer.prefix + name, rows, inputs) for name in every]
        sizes, all_rows = (count, rows, inputs), range(count.length * rows.length)
        return [Part(layer.prefix + names[0], sizes, all_rows, view=_one_after_another)]

    norm = model.vector(f"{name}.norm", gain)
    router = routing.router(Part.whole(layer.prefix + form.router, count, model.hidden))
    up = parts(form.up, Size(2 * width.length // len(form.up), width_field), model.hidden)
    experts = SparseExperts(
        x.value,
        layer.name("down") if residual is True else name,
        count.length,
        router=model.matrix(f"{name}.router", [router], "router", after=gain),
        up=model.matrix(f"{name}.up", up, "experts", after=gain),
        down=model.matrix(f"{name}.down", parts((form.down,), model.hidden, width), "experts"),
        top_k=top_k,
        normalise_gates=normalise_gates,
        gate_scales=model.vector(f"{name}.scales", scales) if scales else None,
        norm=norm,
        epsilon=x.epsilon,
        residual=added.value if added else None,
        gelu=gelu,
    )
    model.add(experts)
    model.smooth([gain], [experts.router, experts.up, *beside])
    return x.at(experts.output)


def _one_after_another(stacked: torch.Tensor) -> torch.Tensor:
    return stacked.flatten(0, 1)
