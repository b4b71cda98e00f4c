"""Runs of rows in a checkpoint's tensors, from which a bundle's tensors are put together."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch


class Size(NamedTuple):
    """A length, and the fields of the config that give it."""

    length: int
    fields: str


@dataclass(frozen=True)
class Part:
    name: str
    #: The tensor's shape, as the config calls for it.
    sizes: tuple[Size, ...]
    #: Of what `view` gives.
    rows: range
    scale: float = 1.0
    #: From the tensor to its rows, where the checkpoint holds them in another form.
    view: Callable[[torch.Tensor], torch.Tensor] | None = None
    #: From any run of those rows and from the `operands`, in float32, to the model's own values.
    function: Callable[..., torch.Tensor] | None = None
    operands: tuple["Part", ...] = ()

    @staticmethod
    def whole(name: str, *sizes: Size) -> "Part":
        return Part(name, sizes, range(sizes[0].length))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size.length for size in self.sizes)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def bias(self) -> "Part":
        """The same rows of this matrix's bias."""
        return replace(self, name=f"{self.module}.bias", sizes=self.sizes[:1])

    def narrow(self, start: int, count: int) -> "Part":
        return replace(self, rows=self.rows[start : start + count])

    def split(self, *counts: int) -> list["Part"]:
        return [self.narrow(sum(counts[:index]), count) for index, count in enumerate(counts)]

    def times(self, factor: float) -> "Part":
        return replace(self, scale=self.scale * factor)

    def through(self, function: Callable[..., torch.Tensor], *operands: "Part") -> "Part":
        return replace(self, function=function, operands=operands)

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """As they are stored."""
        return (self.view(tensor) if self.view else tensor)[self.rows.start : self.rows.stop]
