"""Spends a budget of bytes on the matrices where it lowers the KL divergence most."""

import statistics
from collections.abc import Mapping

import torch

from edgespec.bundle.tensors import GROUP_SIZES
from edgespec.errors import ExportError
from edgespec_export.blueprint import Blueprint, MatrixRecipe
from edgespec_export.float_weights import FloatWeights
from edgespec_export.quantise import INT8, Scheme, nearest_int4
from edgespec_export.sensitivity import Sensitivity

_SAMPLED_ROWS = 128
_INT4_SCHEMES = [Scheme(4, size) for size in GROUP_SIZES]

#: For each matrix, the loss that each scheme is expected to cause.
Losses = dict[str, dict[Scheme, float]]


def budget_bytes(blueprint: Blueprint, bits: float) -> int:
    """The size of int4 at 4 bits, that of int8 at 8, and in proportion between them."""
    least, most = (blueprint.bytes(blueprint.schemes(weights)) for weights in ("int4", "int8"))
    return int(least + (most - least) * (bits - 4) / 4)


def check_improvable(model: str, copied: Mapping[str, Scheme]) -> None:
    if any(scheme.bits == 4 for scheme in copied.values()):
        raise ExportError(
            f"{model} has 4-bit weights already, which more bits cannot improve; leave out --bits."
        )


def expected_losses(
    matrices: Mapping[str, MatrixRecipe],
    weights: FloatWeights,
    sensitivities: Mapping[str, Sensitivity],
) -> Losses:
    """Experts are no modules, so theirs is taken to be the median matrix's loss."""
    losses = {name: _losses(recipe, weights, sensitivities) for name, recipe in matrices.items()}
    measured = {n for n, recipe in matrices.items() if recipe.parts[0].module in sensitivities}
    typical = statistics.median([losses[name][_INT4_SCHEMES[0]] for name in measured] or [1])
    for name in losses.keys() - measured:
        factor = typical / (losses[name][_INT4_SCHEMES[0]] or 1)
        losses[name] = {scheme: factor * loss for scheme, loss in losses[name].items()}
    return losses


def allocate(blueprint: Blueprint, losses: Losses, budget: int) -> dict[str, Scheme]:
    """From the smallest schemes, takes the step that gains most per byte, while any fits."""
    matrices = blueprint.matrices
    sizes = {
        name: {s: s.bytes_for(matrices[name].outputs, matrices[name].inputs) for s in options}
        for name, options in losses.items()
    }
    chosen = {n: min(sizes[n], key=lambda s: (sizes[n][s], losses[n][s])) for n in losses}
    left = budget - blueprint.bytes(blueprint.schemes("int4") | chosen)
    while steps := [
        ((losses[name][now] - loss) / cost, name, scheme, cost)
        for name, now in chosen.items()
        for scheme, loss in losses[name].items()
        if 0 < (cost := sizes[name][scheme] - sizes[name][now]) <= left and loss < losses[name][now]
    ]:
        _, name, scheme, cost = max(steps, key=lambda step: step[0])
        chosen[name], left = scheme, left - cost
    return chosen


def allocate_blindly(blueprint: Blueprint, bits: float) -> dict[str, Scheme]:
    """Schemes of the right size in all, for when there are no weights to measure."""
    losses = {n: {s: 1.0, INT8: 0.0} for n, s in blueprint.schemes("int4").items() if s.bits == 4}
    return allocate(blueprint, losses, budget_bytes(blueprint, bits))


def _losses(
    recipe: MatrixRecipe, weights: FloatWeights, sensitivities: Mapping[str, Sensitivity]
) -> dict[Scheme, float]:
    """From a sample of rows. Next to int4's, int8's loss is nothing."""
    step, rows, factors, first = max(1, recipe.outputs // _SAMPLED_ROWS), [], [], 0
    inputs = torch.zeros(recipe.inputs)
    for part, run in weights.runs(recipe):
        known = sensitivities.get(part.module)
        outputs = part.take(known.outputs) / part.scale**2 if known else torch.ones(len(run))
        inputs += outputs.sum() * (known.inputs if known else 1)
        # A sampled row stands for its run, since a few rows carry most of the gradient.
        rows.append(run[-first % step :: step].clone())
        factors.append(outputs.mean().expand(len(rows[-1])))
        first += len(run)
    sample, factor = torch.cat(rows), torch.cat(factors)
    shares = factor / factor.sum().clamp(min=1e-30)
    errors = {
        s: nearest_int4(sample, s.group_size, inputs).floats() - sample for s in _INT4_SCHEMES
    }
    return {s: float(shares @ error.square() @ inputs) for s, error in errors.items()} | {INT8: 0}
