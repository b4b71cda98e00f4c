"""Float weights to the bundle's formats. docs/quantisation.md has the measurements behind them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from edgespec.bundle.tensors import Matrix, Tensor, gate_and_up_group_size, pack_nibbles

# Levels across a group's range. More than 15 clips its extremes, for finer steps between them.
_INT4_LEVELS = (14.6, 15.0, 15.4, 15.8, 16.3)
# Inputs that the calibration text left idle still count for this share of the mean.
_IMPORTANCE_FLOOR = 0.05
_SMALLEST_HALF = 2.0**-24

#: A "router" stands for any small matrix whose errors grow, and stays in float32.
Role = Literal["table", "mapped table", "router", "experts", "gate and up", "other"]
TABLES = ("table", "mapped table")
#: Values, then scales and offsets if the scheme has them.
Arrays = list[NDArray[Any]]


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int

    @property
    def name(self) -> str:
        return f"int{self.bits}" if self.bits <= 8 else f"fp{self.bits}"

    def outline(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A matrix with its types and shapes, but no place in a file."""
        groups = -(-inputs // self.group_size)
        dtype = {4: "int32", 8: "int8"}.get(self.bits, f"float{self.bits}")
        columns = groups * self.group_size // (8 if self.bits == 4 else 1)
        values = Tensor(f"{name}.values", dtype, (outputs, columns), 0)
        kinds = {4: ["scales", "offsets"], 8: ["scales"]}.get(self.bits, [])
        others = (Tensor(f"{name}.{kind}", "float16", (outputs, groups), 0) for kind in kinds)
        return Matrix(self.bits, self.group_size, inputs, values, *others)

    def bytes_for(self, outputs: int, inputs: int) -> int:
        return sum(tensor.nbytes for tensor in self.outline("", outputs, inputs).tensors)


FLOAT32 = Scheme(32, 32)
INT8 = Scheme(8, 32)
INT4 = Scheme(4, 64)


def scheme_for(weights: str, role: Role, inputs: int) -> Scheme:
    """Under int4 the embedding and the head stay int8: at four bits they double the loss."""
    if role == "router":
        return FLOAT32
    if weights != "int4" or role in TABLES:
        return {"fp32": FLOAT32, "fp16": Scheme(16, 32)}.get(weights, INT8)
    return Scheme(4, gate_and_up_group_size(4, inputs)) if role == "gate and up" else INT4


@dataclass(frozen=True)
class Int4:
    """Nibbles of [outputs, inputs], and scales and offsets of [outputs, groups]."""

    nibbles: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor
    group_size: int

    def floats(self) -> torch.Tensor:
        groups = _groups(self.nibbles, self.group_size)
        values = groups.mul_(self.scales[..., None]).add_(self.offsets[..., None])
        return values.flatten(1)[:, : self.nibbles.shape[1]]

    def arrays(self) -> Arrays:
        padded = np.pad(
            self.nibbles.numpy(), [(0, 0), (0, -self.nibbles.shape[1] % self.group_size)]
        )
        return [pack_nibbles(padded), self.scales.half().numpy(), self.offsets.half().numpy()]


def quantise(rows: torch.Tensor, scheme: Scheme) -> Arrays:
    """To nearest, with 8 bits or more."""
    groups = _groups(rows, scheme.group_size)
    if scheme.bits >= 16:
        return [(groups.half() if scheme.bits == 16 else groups).flatten(1).numpy()]
    scales = _to_scale(groups.abs().amax(-1, keepdim=True) / 127)
    values = (groups / scales).round_().clamp_(-127, 127).to(torch.int8)
    return [values.flatten(1).numpy(), scales[..., 0].half().numpy()]


def nearest_int4(
    rows: torch.Tensor, group_size: int, importance: torch.Tensor | None = None
) -> Int4:
    """`importance` is the mean square of each input."""
    groups, inputs = _groups(rows, group_size), rows.shape[1]
    weights = torch.ones(inputs) if importance is None else importance
    scales, offsets = fit_int4(groups, _groups(weights[None], group_size)[0])
    nibbles = nibbles_of(groups, scales, offsets).flatten(1)[:, :inputs].to(torch.uint8)
    return Int4(nibbles, scales[..., 0], offsets[..., 0], group_size)


def _groups(rows: torch.Tensor, size: int) -> torch.Tensor:
    padded = torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % size))
    return padded.reshape(len(rows), -1, size)


def _to_scale(exact: torch.Tensor) -> torch.Tensor:
    """Rounded to fp16. Subnormals are coarse, so those round up, or weights would be clipped."""
    subnormal = (exact / _SMALLEST_HALF).ceil_().clamp_(min=1) * _SMALLEST_HALF
    return torch.where(exact < 2.0**-14, subnormal, exact.half().float())


def nibbles_of(groups: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return ((groups - offsets) / scales).round_().clamp_(0, 15)


def fit_int4(groups: torch.Tensor, importance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Tries several grids, refits each by weighted least squares, and keeps each group's best."""
    weights = (importance / importance.mean()).nan_to_num(1) + _IMPORTANCE_FLOOR
    weights /= weights.sum(-1, keepdim=True)

    def mean(x: torch.Tensor) -> torch.Tensor:
        return (x * weights).sum(-1, keepdim=True)

    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    mean_weight = mean(groups)
    fits = []
    for levels in _INT4_LEVELS:
        step = ((high - low) / levels).clamp_(min=_SMALLEST_HALF)
        nibbles = nibbles_of(groups, step, (high + low) / 2 - 7.5 * step)
        mean_nibble = mean(nibbles)
        centred = nibbles - mean_nibble
        scales = _to_scale(mean(centred * (groups - mean_weight)) / (mean(centred**2) + 1e-12))
        offsets = (mean_weight - scales * mean_nibble).half().float()
        fits.append((mean((nibbles * scales + offsets - groups).square_()), scales, offsets))
    errors, scales, offsets = (torch.stack(part) for part in zip(*fits, strict=True))
    best = errors.nan_to_num(torch.inf).argmin(0, keepdim=True)
    return scales.gather(0, best)[0], offsets.gather(0, best)[0]
