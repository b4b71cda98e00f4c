"""Rounds to int4 one input at a time, and lets the later ones make up for each error.

That is GPTQ (Frantar et al., 2023). As in GPTAQ (Li et al., 2025), the matrix also makes up for
errors that reach it from earlier layers.
"""

from dataclasses import dataclass

import numpy as np
import torch

from edgespec.bundle.tensors import Floats
from edgespec_export.quantise import Int4, fit_int4, nibbles_of

# Few rows show correlations that other text lacks. These shrink them, the first per input and row.
_SHRINKAGE, _LEAST_SHRINKAGE = 4.0, 0.01
# Inputs that the text left idle still count for this share of the median.
_FLOOR = 0.02
# Over the median row's. Attention's sink matters, but can be more than float32 could factorise.
_LARGEST_ENERGY = 1000
# Of the inherited error. All of it would be fitted to the calibration text.
_CORRECTED_SHARE = 0.7
_ROWS_AT_A_TIME = 4096


@dataclass(frozen=True)
class Samples:
    """A row for each token. Errors are what the float model has, less what the rounded one has."""

    inputs: Floats
    input_errors: Floats | None = None
    #: Of what is added to the outputs.
    residual_errors: Floats | None = None


def round_with_feedback(weights: torch.Tensor, samples: Samples, group_size: int) -> Int4:
    """Changes `samples`, to spare their memory."""
    inputs = weights.shape[1]
    shares = _row_shares(samples.inputs)
    x = np.multiply(samples.inputs, shares, out=samples.inputs)
    order, lower = _factorise(x, group_size)

    def arranged(by_input: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(by_input, (0, 0, 0, -inputs % group_size))[order]

    aims = None
    if samples.input_errors is not None:
        errors = np.multiply(samples.input_errors, shares, out=samples.input_errors)
        if samples.residual_errors is None:
            wanted = np.linalg.multi_dot([x.T, errors, weights.numpy().T])
        else:
            wanted = x.T @ (errors @ weights.numpy().T + samples.residual_errors * shares)
        aims = arranged(torch.from_numpy(wanted)).mul_(_CORRECTED_SHARE)
        aims = torch.linalg.solve_triangular(lower, aims, upper=False)
    nibbles, scales, offsets = _round_groups(arranged(weights.T), lower, aims, group_size)
    groups = (order[::group_size] // group_size).argsort()
    return Int4(
        nibbles[order.argsort()][:inputs].T, scales[groups].T, offsets[groups].T, group_size
    )


def _row_shares(x: Floats) -> Floats:
    """Factors that bound each row, and bring the median to 1, far from overflow."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))[:, None]
    median = np.median(lengths) or 1
    shares: Floats = (1 / np.maximum(median, lengths / _LARGEST_ENERGY**0.5)).astype(np.float32)
    return shares


def _factorise(x: Floats, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """An order of the padded inputs, and the Cholesky factor of their Hessian in that order.

    Larger inputs come later, and are rounded first. Groups stay whole, so no kernel needs it.
    """
    rows, inputs = x.shape
    squares = torch.from_numpy(np.einsum("ij,ij->j", x, x))
    floor = _FLOOR * float(squares.median()) + 1e-4 * float(squares.mean()) or 1
    squares = torch.nn.functional.pad(squares, (0, -inputs % group_size))
    groups = squares.view(-1, group_size)
    within = groups.argsort(stable=True) + torch.arange(0, len(squares), group_size)[:, None]
    order = within[groups.sum(1).argsort(stable=True)].flatten()

    ordered = np.take(x, order.numpy(), axis=1, mode="clip")
    ordered[:, order.numpy() >= inputs] = 0
    hessian = torch.from_numpy(ordered.T @ ordered)
    del ordered
    hessian.diagonal().add_(
        (_SHRINKAGE * inputs / rows + _LEAST_SHRINKAGE) * squares[order] + floor
    )
    return order, torch.linalg.cholesky(hessian)


def _round_groups(
    target: torch.Tensor, lower: torch.Tensor, aims: torch.Tensor | None, size: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The loss is the square of lowerᵀ · errors + aims. An input's term has no earlier one's error.

    All tensors are by input, then output. `target` becomes the errors.
    """
    nibbles, fits = torch.empty(target.shape, dtype=torch.uint8), []
    for start in reversed(range(0, len(target), size)):
        group, done = slice(start, start + size), slice(start + size, None)
        block = lower[group, group]
        inherited = lower[done, group].T @ target[done] + (0 if aims is None else aims[group])
        best = target[group] + torch.linalg.solve_triangular(block.T, inherited, upper=True)
        importance = block.diagonal().square()
        runs = [
            fit_int4(run.contiguous()[:, None], importance) for run in best.T.split(_ROWS_AT_A_TIME)
        ]
        scales, offsets = (torch.cat(part).flatten() for part in zip(*runs, strict=True))
        feedback, errors = (block / block.diagonal()).T.contiguous(), torch.zeros_like(best)
        for i in reversed(range(size)):
            wish = torch.addmv(best[i], errors[i:].T, feedback[i, i:])
            nibbles[start + i] = chosen = nibbles_of(wish, scales, offsets)
            torch.sub(best[i], torch.addcmul(offsets, chosen, scales), out=errors[i])
        target[group] += errors - best
        fits.append((scales, offsets))
    scales, offsets = (torch.stack(part) for part in zip(*reversed(fits), strict=True))
    return nibbles, scales, offsets
