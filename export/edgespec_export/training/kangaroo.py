"""Kangaroo: an adapter from one of the target's first layers to its output rows."""

import dataclasses

import torch
from torch.nn import ModuleDict, ModuleList

from edgespec_export.training.batches import Batch
from edgespec_export.training.head import STARTING_GAIN, Frozen, Guess, Head, evening_gain
from edgespec_export.training.layers import Attention, Shape


def adapter_shape(target: Shape) -> Shape:
    """All that an adapter adds passes through its values, so every head has its own."""
    return dataclasses.replace(target, kv_heads=target.heads)


class Adapter(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, target: Shape, tap: int) -> None:
        super().__init__()
        self.tap, self._shape = tap, adapter_shape(target)
        attention = Attention(self._shape, target.hidden)
        self.layers = ModuleList(
            [ModuleDict({"input_layernorm": target.norm(), "self_attn": attention})]
        )
        self.norm = target.norm()
        # The size of the stream that attention adds to. It ends up in `o_proj`.
        self.register_buffer("scale", torch.ones(()))

    def adapt(self, sample: Batch, final_gain: torch.Tensor) -> None:
        states = sample.parted(sample.states[self.tap])[1]
        self.layers[0].input_layernorm.weight.copy_(evening_gain(self._shape.normalised(states)))
        self.norm.weight.copy_(STARTING_GAIN * final_gain)
        self.scale.copy_(states.square().mean(1).sqrt().median())

    def forward(self, batch: Batch) -> torch.Tensor:
        layer, states = self.layers[0], batch.states[self.tap]
        prompts, answers = batch.parted(layer.input_layernorm(states))
        added = layer.self_attn(answers, batch, layer.self_attn.begin(prompts, batch))
        return self.norm(batch.parted(states)[1] + self.scale * added)

    def tensors(self, prefix: str = "") -> dict[str, torch.Tensor]:
        tensors, output = self.state_dict(), "layers.0.self_attn.o_proj.weight"
        tensors[output] = tensors[output] * tensors.pop("scale")
        return {prefix + name: tensor for name, tensor in tensors.items()}


class Kangaroo(Head):
    shift = 0
    least_layers = 2

    def __init__(self, frozen: Frozen) -> None:
        super().__init__(frozen)
        self.adapter = Adapter(self.shape, *self.taps(self.shape.layers))

    @staticmethod
    def taps(layers: int) -> tuple[int, ...]:
        return (min(2, layers - 1),)

    def adapt(self, sample: Batch) -> None:
        self.adapter.adapt(sample, self.frozen.final_gain)

    def forward(self, batch: Batch) -> list[Guess]:
        return [Guess(self.adapter(batch))]

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.adapter.tensors() | {"lm_head.weight": self.frozen.rows, "d2t": self.d2t}

    def config(self) -> dict[str, object]:
        return adapter_shape(self.shape).llama_config() | {"exit_layer": self.adapter.tap}
