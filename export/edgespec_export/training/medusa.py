"""Medusa: independent heads on the target's final state."""

import torch
from torch.nn import Linear, ModuleList, functional

from edgespec_export.training.batches import Batch
from edgespec_export.training.head import Frozen, Guess, Head

_HEADS = 4


class Medusa(Head):
    """A head's output rows are the target's times a square matrix, which needs far less text."""

    def __init__(self, frozen: Frozen) -> None:
        super().__init__(frozen)
        hidden = self.shape.hidden
        self.blocks = ModuleList(Linear(hidden, hidden) for _ in range(_HEADS))
        self.outputs = ModuleList(Linear(hidden, hidden, bias=False) for _ in range(_HEADS))
        for output in self.outputs:
            torch.nn.init.zeros_(output.weight)

    @staticmethod
    def taps(layers: int) -> tuple[int, ...]:
        return (layers,)

    def forward(self, batch: Batch) -> list[Guess]:
        states = self.final_state(batch.parted(batch.states[self.shape.layers])[1])
        return [
            Guess(output(states + functional.silu(block(states))).roll(depth, 0), depth)
            for depth, (block, output) in enumerate(zip(self.blocks, self.outputs, strict=True))
        ]

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {"d2t": self.d2t}
        for k, (block, output) in enumerate(zip(self.blocks, self.outputs, strict=True)):
            tensors |= block.state_dict(prefix=f"{k}.0.linear.")
            tensors[f"{k}.1.weight"] = self.logits(output.weight.T).T
        return tensors

    def config(self) -> dict[str, object]:
        return {"medusa_num_heads": _HEADS, "medusa_num_layers": 1}
