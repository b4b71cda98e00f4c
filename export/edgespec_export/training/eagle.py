"""EAGLE, whose head EAGLE-2 and SAM-Decoding use too."""

import torch
from torch.nn import Linear, ModuleDict, ModuleList, functional

from edgespec_export.training.batches import Batch
from edgespec_export.training.head import Frozen, Guess, Head, Pull, evening_gain
from edgespec_export.training.layers import Attention, Mlp

_CROSS_ENTROPY = 0.1
_NOISE = 0.1
_MEASURED_STEPS = 3


class Eagle(Head):
    def __init__(self, frozen: Frozen) -> None:
        super().__init__(frozen)
        shape = self.shape
        self.fc = Linear(2 * shape.hidden, shape.hidden)
        layer = {
            "self_attn": Attention(shape, shape.hidden),
            "post_attention_layernorm": shape.norm(),
            "mlp": Mlp(shape),
        }
        self.layers = ModuleList([ModuleDict(layer)])
        # No norm comes before `fc`, so these gains end up in its weights.
        self.register_buffer("gains", torch.ones(2 * shape.hidden))

    @staticmethod
    def taps(layers: int) -> tuple[int, ...]:
        return (layers,)

    def adapt(self, sample: Batch) -> None:
        tokens = self.frozen.embedding[sample.parted(sample.tokens)[1]]
        gains = evening_gain(tokens), evening_gain(self.final_state(sample.teacher))
        self.gains.copy_(torch.cat(gains))

    def forward(self, batch: Batch) -> list[Guess]:
        layer = self.layers[0]
        asked, tokens = batch.parted(self.frozen.embedding[batch.tokens])
        of_prompts, states = batch.parted(self.final_state(batch.states[self.shape.layers]))
        past = layer.self_attn.begin(self._fused(asked, of_prompts), batch)
        guesses = []
        for depth in range(1 if self.training else _MEASURED_STEPS):
            states = self._fused(tokens, states)
            states = states + layer.self_attn(states, batch, past)
            states = states + layer.mlp(layer.post_attention_layernorm(states))
            guesses.append(Guess(states, depth))
            states = states.roll(1, 0)
        return guesses

    def _fused(self, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        if self.training:
            states = states + torch.empty_like(states).uniform_(-_NOISE, _NOISE)
        return self.fc(torch.cat([tokens, states], 1) * self.gains).float()

    def pulls(self, batch: Batch) -> list[Pull]:
        [guess] = self(batch)
        distance = functional.smooth_l1_loss(guess.states, self.final_state(batch.teacher))
        return [(distance, None), *self.cross_entropy([guess], batch, _CROSS_ENTROPY)]

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = super().tensors()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("gains")
        return tensors

    def config(self) -> dict[str, object]:
        return self.shape.llama_config() | {"bias": True}
