"""How much the model's predictions suffer from an error in each weight, to second order.

That is the Fisher information, taken to be a factor per output times a factor per input.
"""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


@dataclass
class Sensitivity:
    #: The squares of the gradients, summed over tokens.
    outputs: torch.Tensor
    #: The squares of the inputs, weighted by their tokens' gradients.
    weighted_inputs: torch.Tensor

    @property
    def inputs(self) -> torch.Tensor:
        return self.weighted_inputs / self.outputs.sum().clamp(min=1e-30)


def measure_sensitivity(
    model: Any, modules: Collection[str], chunks: Sequence[Sequence[int]]
) -> dict[str, Sensitivity]:
    """By module, of a model with transformers' interface."""
    found: dict[str, Sensitivity] = {}

    def on_gradient(name: str, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        squares = gradient.flatten(0, -2).square()
        weighted = squares.sum(1) @ inputs.flatten(0, -2).square()
        sums = found.setdefault(name, Sensitivity(torch.zeros(()), torch.zeros(())))
        found[name] = Sensitivity(sums.outputs + squares.sum(0), sums.weighted_inputs + weighted)

    def on_output(name: str, _: object, inputs: Any, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(functools.partial(on_gradient, name, inputs[0].detach()))

    random = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for name, module in model.named_modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = functools.partial(_recomputed, module.forward)
                hooks.callback(delattr, module, "forward")
            if name in modules:
                hooks.enter_context(
                    module.register_forward_hook(functools.partial(on_output, name))
                )
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(_with_gradient))
        for chunk in chunks:
            logits = model(torch.tensor([chunk]), use_cache=False).logits[0]
            # The model's own samples, not the text's tokens: KL divergence is from the model.
            noise = torch.empty_like(logits).exponential_(generator=random).log_()
            labels = noise.neg_().add_(logits.detach()).argmax(-1)
            torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
    return found


def _with_gradient(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
    return embedded.detach().requires_grad_()


def _recomputed(forward: Any, stream: torch.Tensor, *others: Any, **named: Any) -> Any:
    """Otherwise the backward pass would keep every layer's weights as float32."""
    # Each layer's own backward pass would go through the per-layer embeddings again.
    others = tuple(each.detach() if torch.is_tensor(each) else each for each in others)
    return checkpoint(lambda x: forward(x, *others, **named), stream, use_reentrant=True)
