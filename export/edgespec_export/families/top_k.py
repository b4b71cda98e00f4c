"""Mixtures whose router picks a fixed number of SwiGLU experts."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from edgespec.bundle.ops import MAX_EXPERTS, Operator, SparseExperts
from edgespec.bundle.tensors import Tensor
from edgespec_export.families.decoder import feed_forward_norm
from edgespec_export.refusals import require_count
from edgespec_export.weights import Part, View, WeightSink


@dataclass(frozen=True)
class TensorNames:
    """Below a layer. A name with `{}` is one tensor per expert, and any other holds them all."""

    router: str
    #: Gate and up, apart or as one.
    up: tuple[str, ...]
    down: str


#: As transformers holds them in memory, and as it can save them.
STACKED = TensorNames("mlp.gate.weight", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj")


@dataclass(frozen=True)
class TopKLayers:
    config: Any
    #: The forms in which a checkpoint may come, the usual one first.
    forms: tuple[TensorNames, ...]
    layers: Container[int]
    count_field: str = "num_local_experts"
    width_field: str = "intermediate_size"
    layers_field: str = "model_type"
    normalise_gates: bool = True

    def __post_init__(self) -> None:
        require_count(self.count_field, self._experts, MAX_EXPERTS)
        require_count("num_experts_per_tok", self.config.num_experts_per_tok, self._experts)
        require_count(self.width_field, getattr(self.config, self.width_field))

    @property
    def _experts(self) -> Any:
        return getattr(self.config, self.count_field)

    def __contains__(self, layer: int) -> bool:
        return layer in self.layers

    def field_behind(self, tensor: str) -> str:
        return f"{self.count_field}, {self.layers_field}"

    def readers_of_norm(self, weights: WeightSink, layer: int) -> list[str]:
        router, up, _ = self._parts(weights, layer)
        return [part.name for part in (router, *up)]

    def operators(
        self, weights: WeightSink, layer: int, norm: Tensor, epsilon: float
    ) -> list[Operator]:
        c, name, stream = self.config, f"{layer}.experts", f"{layer}.out"
        router, up, down = self._parts(weights, layer)
        hidden, inner, reads = c.hidden_size, getattr(c, self.width_field), feed_forward_norm(layer)
        return [
            SparseExperts(
                stream,
                f"{layer}.down",
                self._experts,
                router=weights.router(f"{name}.router", router, hidden, mean_of=[]),
                up=weights.matrix(f"{name}.up", up, hidden, "hidden_size", reads=reads),
                down=weights.matrix(f"{name}.down", down, inner, self.width_field),
                top_k=c.num_experts_per_tok,
                normalise_gates=self.normalise_gates,
                norm=norm,
                epsilon=epsilon,
                residual=stream,
            )
        ]

    def _parts(self, weights: WeightSink, layer: int) -> tuple[Part, list[Part], list[Part]]:
        prefix, experts = f"model.layers.{layer}.", self._experts
        hidden, inner = self.config.hidden_size, getattr(self.config, self.width_field)
        present = (form for form in self.forms if weights.has(prefix + form.down.format(0)))
        form = next(present, self.forms[0])

        def parts(names: tuple[str, ...], rows: int, field: str, inputs: int) -> list[Part]:
            if "{}" in names[0]:
                every = (name.format(expert) for expert in range(experts) for name in names)
                return [Part(prefix + name, rows // len(names), field) for name in every]
            view = View((experts, rows, inputs), lambda stacked: stacked.flatten(0, 1))
            fields = f"{self.count_field}, {field}"
            return [Part(prefix + names[0], experts * rows, fields, view=view)]

        return (
            Part(prefix + form.router, experts, self.count_field),
            parts(form.up, 2 * inner, self.width_field, hidden),
            parts((form.down,), hidden, "hidden_size", inner),
        )
