"""CATS: two of Kangaroo's adapters, one that drafts and one that corrects the draft."""

import torch

from edgespec_export.training.batches import Batch
from edgespec_export.training.head import Frozen, Guess, Head
from edgespec_export.training.kangaroo import Adapter, adapter_shape

_TEACHERS_BEST = 20


class Cats(Head):
    shift = 0
    least_layers = 3

    def __init__(self, frozen: Frozen) -> None:
        super().__init__(frozen)
        early, middle = self.taps(self.shape.layers)
        self.drafter, self.verifier = Adapter(self.shape, early), Adapter(self.shape, middle)

    @staticmethod
    def taps(layers: int) -> tuple[int, ...]:
        middle = max(2, layers // 2)
        return min(3, middle - 1), middle

    def adapt(self, sample: Batch) -> None:
        for adapter in (self.drafter, self.verifier):
            adapter.adapt(sample, self.frozen.final_gain)

    def forward(self, batch: Batch) -> list[Guess]:
        return [Guess(self.drafter(batch)), Guess(self.verifier(batch), label="verifier")]

    def teacher(self, batch: Batch) -> torch.Tensor:
        logits = self.teacher_logits(batch)
        best, ids = logits.topk(min(_TEACHERS_BEST, logits.shape[1]), sorted=False)
        return torch.zeros_like(logits).scatter_(1, ids, best.softmax(-1).to(logits.dtype))

    def tensors(self) -> dict[str, torch.Tensor]:
        shared = {"lm_head.weight": self.frozen.rows, "d2t": self.d2t}
        return self.drafter.tensors("drafter.") | self.verifier.tensors("verifier.") | shared

    def config(self) -> dict[str, object]:
        layers = {"exit_layer": self.drafter.tap, "verifier_layer": self.verifier.tap}
        return adapter_shape(self.shape).llama_config() | layers
