"""A matrix of integers, in the one form to which every format is unpacked."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Quantised:
    """weight = scale * (value - zero) + offset, with all but the value shared by a group of inputs.

    The last group of a row may be short. Stacked experts have one more axis in front.
    """

    bits: int
    group_size: int
    #: uint8 [rows, inputs], below 2 ** bits.
    values: torch.Tensor
    #: float32 [rows, groups], as are the next two.
    scales: torch.Tensor
    #: Whole numbers.
    zeros: torch.Tensor
    offsets: torch.Tensor | None = None

    def floats(self) -> torch.Tensor:
        inputs = self.values.shape[-1]
        padded = torch.nn.functional.pad(self.values, (0, -inputs % self.group_size))
        groups = padded.unflatten(-1, (-1, self.group_size)).float()
        groups.sub_(self.zeros[..., None]).mul_(self.scales[..., None])
        if self.offsets is not None:
            groups += self.offsets[..., None]
        return groups.flatten(-2)[..., :inputs]

    def rows(self, take: Callable[[torch.Tensor], torch.Tensor]) -> "Quantised":
        """`take` picks and orders rows. Along the last axis, it may only move whole groups."""
        offsets = None if self.offsets is None else take(self.offsets)
        values, scales, zeros = map(take, (self.values, self.scales, self.zeros))
        return Quantised(self.bits, self.group_size, values, scales, zeros, offsets)

    def times(self, factors: torch.Tensor | float) -> "Quantised":
        """One factor, or a column with one for each row."""
        offsets = None if self.offsets is None else self.offsets * factors
        return replace(self, scales=self.scales * factors, offsets=offsets)


def symmetric(bits: int, group_size: int, values: torch.Tensor, scales: torch.Tensor) -> Quantised:
    """The zero lies in the middle of the values' range."""
    zeros = torch.tensor(2.0 ** (bits - 1)).expand(scales.shape)
    return Quantised(bits, group_size, values, scales.float(), zeros)


@dataclass(frozen=True)
class InputMap:
    """Column j of the integers reads input `order[j]`, after `scales` has scaled the inputs."""

    order: torch.Tensor | None = None
    scales: torch.Tensor | None = None

    def __bool__(self) -> bool:
        return self.order is not None or self.scales is not None

    def absorbed_by(self, weights: torch.Tensor) -> torch.Tensor:
        """The float matrix that does the same to plain inputs."""
        if self.order is not None:
            weights = weights[:, self.order.argsort()]
        return weights if self.scales is None else weights * self.scales
