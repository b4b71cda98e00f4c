"""What the methods have in common: the frozen parts of the target, and the loss."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn import functional

from edgespec_export.training.batches import Batch
from edgespec_export.training.layers import Shape

#: A tensor and the loss's gradient by it, which for the loss itself is None.
Pull = tuple[torch.Tensor, torch.Tensor | None]

#: A share of the final gain. With all of it, a new head is sure of random tokens.
STARTING_GAIN = 0.4

_DECAY_BY_DEPTH = 0.8


@dataclass(frozen=True)
class Frozen:
    """Of the target."""

    shape: Shape
    embedding: torch.Tensor
    final_gain: torch.Tensor
    #: The ids that the head can guess, in rising order, and the target's output rows for them.
    vocabulary: torch.Tensor
    rows: torch.Tensor
    #: Of its logits, or 0.
    soft_cap: float = 0.0


@dataclass(frozen=True)
class Guess:
    """For each answer row, a state from which the target's output rows predict the next token."""

    states: torch.Tensor
    #: How many tokens before this one have been guessed too.
    depth: int = 0
    label: str = ""

    @property
    def name(self) -> str:
        return self.label or f"token {self.depth + 1}"


class Head(torch.nn.Module):  # type: ignore[misc]
    """A method. Its `state_dict` has the published names, unless `tensors` says otherwise."""

    #: As in `Packer`.
    shift: ClassVar[int] = 1
    least_layers: ClassVar[int] = 1
    learning_rate: ClassVar[float] = 3e-3

    def __init__(self, frozen: Frozen) -> None:
        super().__init__()
        self.frozen, self.shape = frozen, frozen.shape
        # It changes no probability, and keeps logits small enough for bfloat16.
        self._centred_rows = frozen.rows - frozen.rows.mean(0)

    @staticmethod
    def taps(layers: int) -> tuple[int, ...]:
        raise NotImplementedError

    def adapt(self, sample: Batch) -> None:
        """Fits the starting weights to the scale of the target's states."""

    def forward(self, batch: Batch) -> list[Guess]:
        raise NotImplementedError

    def config(self) -> dict[str, object]:
        raise NotImplementedError

    def tensors(self) -> dict[str, torch.Tensor]:
        return {**self.state_dict(), "lm_head.weight": self.frozen.rows, "d2t": self.d2t}

    @property
    def d2t(self) -> torch.Tensor:
        ids = self.frozen.vocabulary
        return ids - torch.arange(len(ids), device=ids.device)

    def final_state(self, last_stream: torch.Tensor) -> torch.Tensor:
        return self.shape.normalised(last_stream) * self.frozen.final_gain

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return functional.linear(states, self._centred_rows)

    def teacher(self, batch: Batch) -> torch.Tensor:
        return self.teacher_logits(batch).softmax(-1)

    def teacher_logits(self, batch: Batch) -> torch.Tensor:
        states, cap = self.final_state(batch.teacher), self.frozen.soft_cap
        if cap:
            return cap * torch.tanh(functional.linear(states, self.frozen.rows) / cap)
        return self.logits(states)

    def pulls(self, batch: Batch) -> list[Pull]:
        return self.cross_entropy(self(batch), batch)

    def cross_entropy(self, guesses: list[Guess], batch: Batch, weight: float = 1) -> list[Pull]:
        """Only its gradient, which takes a third of the passes over the logits."""
        teacher, pulls = self.teacher(batch), list[Pull]()
        for guess in guesses:
            logits = self.logits(guess.states)
            share = weight * _DECAY_BY_DEPTH**guess.depth / len(logits)
            shares = (share * (batch.offsets >= guess.depth))[:, None].to(logits.dtype)
            gradient = logits.detach().softmax(-1).sub_(teacher).mul_(shares)
            pulls.append((logits, gradient.to(logits.dtype)))
        return pulls


def evening_gain(rows: torch.Tensor) -> torch.Tensor:
    """Gives each channel the same size. A few of a residual stream's would drown the others."""
    squares = rows.square().mean(0)
    return (squares + 0.1 * squares.median() + 1e-12).rsqrt()
