"""DECO (BlockFFN-v2) and the retrained BlockFFN-v1: Llama, with ReLU-routed experts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgespec.bundle.ops import Linear, Operator, SparseExperts
from edgespec.bundle.tensors import Matrix, Tensor
from edgespec_export.families.deco_config import SPELLINGS, DecoSettings
from edgespec_export.families.deco_torch import load_deco
from edgespec_export.families.decoder import Decoder, feed_forward_norm
from edgespec_export.weights import Part, View, WeightSink

_WIDTH, _SHARED_WIDTH = "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"
_FIELD_BEHIND = {
    "expert_gate_proj": "expert_not_gated",
    "expert_act": "expert_act_func",
    "expert_bias": "moe_router_enable_expert_bias",
    "router_norm": "router_norm_type, router_norm_fixed",
    "shared_experts": _SHARED_WIDTH,
}


def describe(config: Any) -> Decoder:
    sparse = _DecoLayers(config.deco, config.hidden_size)
    return Decoder(config, sparse=sparse, spellings=SPELLINGS, load_original=load_deco)


@dataclass(frozen=True)
class _DecoLayers:
    settings: DecoSettings
    hidden: int

    def __contains__(self, layer: int) -> bool:
        return layer in self.settings.sparse_layers

    def field_behind(self, tensor: str) -> str:
        return _FIELD_BEHIND.get(tensor.split(".")[4], "moe_layer_freq")

    def readers_of_norm(self, weights: WeightSink, layer: int) -> list[str]:
        modules = ["moe_router", *self._projections]
        if self.settings.shared_width:
            modules += ["shared_experts.gate_proj", "shared_experts.up_proj"]
        return [_weight(layer, module) for module in modules]

    def operators(
        self, weights: WeightSink, layer: int, norm: Tensor, epsilon: float
    ) -> list[Operator]:
        s, name, stream = self.settings, f"{layer}.experts", f"{layer}.out"
        up, activation_norm = self._up(weights, layer), None
        per_expert = up.outputs // s.experts
        activated = [up.rows(e * per_expert, s.width) for e in range(s.experts * s.subtracts_mean)]
        router = Part(_weight(layer, "moe_router"), s.experts, "num_experts")
        if s.normalises_activations:
            gain = Part(_weight(layer, "expert_act.rms_norm"), s.width, _WIDTH)
            activation_norm = weights.vector(f"{name}.activation_norm", [gain])
        shared = self._shared_expert(weights, layer, norm, epsilon) if s.shared_width else []
        routed = SparseExperts(
            stream,
            f"{layer}.down",
            s.experts,
            router=weights.router(f"{name}.router", router, self.hidden, mean_of=activated),
            up=up,
            down=self._down(weights, layer),
            normalise_gates=s.normalises_gates,
            gate_scales=self._gate_scales(weights, layer),
            activation_norm=activation_norm,
            norm=norm,
            epsilon=epsilon,
            residual=shared[-1].output if shared else stream,
        )
        return [*shared, routed]

    @property
    def _projections(self) -> list[str]:
        return ["expert_gate_proj"] * self.settings.is_gated + ["expert_up_proj"]

    def _up(self, weights: WeightSink, layer: int) -> Matrix:
        experts, width = self.settings.experts, self.settings.width

        def part(expert: int, module: str) -> Part:
            rows = slice(expert * width, (expert + 1) * width)
            view = View((experts * width, self.hidden), lambda stored: stored[rows])
            return Part(_weight(layer, module), width, f"num_experts, {_WIDTH}", view=view)

        parts = [part(expert, module) for expert in range(experts) for module in self._projections]
        name, reads = f"{layer}.experts.up", feed_forward_norm(layer)
        return weights.matrix(name, parts, self.hidden, "hidden_size", reads=reads)

    def _down(self, weights: WeightSink, layer: int) -> Matrix:
        """As stored, an expert is a run of columns."""
        experts, width = self.settings.experts, self.settings.width
        view = View(
            (self.hidden, experts * width),
            lambda stored: stored.unflatten(1, (experts, width)).transpose(0, 1).flatten(0, 1),
        )
        source, rows = _weight(layer, "expert_down_proj"), experts * self.hidden
        part = Part(source, rows, "hidden_size, num_experts", view=view)
        return weights.matrix(f"{layer}.experts.down", [part], width, _WIDTH)

    def _gate_scales(self, weights: WeightSink, layer: int) -> Tensor:
        s, name = self.settings, f"{layer}.experts.gate_scales"
        if s.has_unused_scales:
            weights.skip(_weight(layer, "router_norm"))
        if not s.stored_scales:
            return weights.constant(name, np.full(s.experts, s.fixed_scale, np.float32))
        part = Part(
            _weight(layer, "router_norm"), s.stored_scales, "num_experts, router_norm_scalar"
        )
        if s.stored_scales == s.experts:
            return weights.vector(name, [part])
        return weights.repeated(name, part, s.experts)

    def _shared_expert(
        self, weights: WeightSink, layer: int, norm: Tensor, epsilon: float
    ) -> list[Linear]:
        width, stream = self.settings.shared_width, f"{layer}.out"
        inner, output = f"{layer}.shared.gate_up", f"{layer}.shared.down"
        gate, up, down = (
            _weight(layer, f"shared_experts.{n}_proj") for n in ("gate", "up", "down")
        )
        parts = [Part(source, width, _SHARED_WIDTH) for source in (gate, up)]
        widening = weights.matrix(inner, parts, self.hidden, "hidden_size")
        narrowing = weights.matrix(
            output, [Part(down, self.hidden, "hidden_size")], width, _SHARED_WIDTH
        )
        return [
            Linear(stream, inner, widening, norm, epsilon, swiglu=True),
            Linear(inner, output, narrowing, residual=stream),
        ]


def _weight(layer: int, module: str) -> str:
    return f"model.layers.{layer}.mlp.{module}.weight"
