"""Copies a quantised checkpoint's integers into the bundle, where its formats can hold them."""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from edgespec.bundle.tensors import GROUP_SIZES, pack_nibbles
from edgespec_export.blueprint import Blueprint, MatrixRecipe, SmoothGroup
from edgespec_export.quantise import INT8, TABLES, Arrays, Scheme
from edgespec_export.source import ModelSource
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.quantised import Quantised

logger = logging.getLogger("edgespec.export")

_WEIGHTS_AT_A_TIME = 1 << 22
#: "rounded" keeps the integers, but their scales and offsets round to fp16.
Fidelity = Literal["exact", "rounded", "requantised"]


@dataclass(frozen=True)
class Outcome:
    """What became of one matrix."""

    stored_as: str
    scheme: Scheme
    fidelity: Fidelity


class CopyPlan:
    """Which matrices are copied, and how the others are stored.

    `weights` is what the user asked for. None keeps what the checkpoint has, and gives int8 to the
    rest, so that nothing is rounded to four bits twice.
    """

    def __init__(self, blueprint: Blueprint, source: WeightSource, weights: str | None) -> None:
        self._blueprint, self._source, self._asked = blueprint, source, weights
        # Parts that follow each other often share one tensor.
        self._unpacked = functools.lru_cache(1)(source.quantised)
        #: For the matrices that are not copied.
        self.rounding = weights or "int8"
        self.copied: dict[str, Scheme] = {}
        self._exact: set[str] = set()
        if source.is_quantised and self.rounding in ("int4", "int8"):
            for name, recipe in blueprint.matrices.items():
                if scheme := self._fitting(recipe):
                    self.copied[name] = scheme
        self.schemes = blueprint.schemes(self.rounding) | self.copied
        to_int4 = self.to_int4
        parts = (part for name in to_int4 for part in blueprint.matrices[name].parts)
        if any(source.quantisation(part.name) for part in parts):
            logger.warning(
                "--weights int4 rounds %d matrices a second time; without it, they become int8.",
                len(to_int4),
            )

    @property
    def to_int4(self) -> dict[str, Scheme]:
        """The matrices that export itself rounds to four bits."""
        return {n: s for n, s in self.schemes.items() if s.bits == 4 and n not in self.copied}

    @property
    def weights(self) -> str:
        """For the manifest: the format of most of the layers' weights."""
        return self._asked or main_format(self._blueprint, self.schemes)

    def smooth_groups(self) -> list[SmoothGroup]:
        """Those that change no tensor that is copied."""
        matrices = self._blueprint.matrices
        copied = {part.name for name in self.copied for part in matrices[name].parts}

        def names(group: SmoothGroup) -> set[str]:
            readers = (part for matrix in group.consumers for part in matrix.parts)
            return {part.name for part in (*group.producers, *readers)}

        return [group for group in self._blueprint.smooth_groups if not names(group) & copied]

    def arrays(self, name: str) -> list[Arrays]:
        """Of a matrix that is copied, for one run of rows after another."""
        runs = self._runs(self._blueprint.matrices[name])
        stored = [_stored(run, self.copied[name]) for run in runs if run]
        if all(is_exact for _, is_exact in stored):
            self._exact.add(name)
        return [arrays for arrays, _ in stored]

    def outcomes(self) -> dict[str, Outcome]:
        """Once all is written."""
        outcomes = {}
        for name, recipe in self._blueprint.matrices.items():
            labels = (self._source.quantisation(part.name) or "floats" for part in recipe.parts)
            scheme = self.schemes[name]
            fidelity: Fidelity = "requantised"
            if name in self._exact or scheme.bits == 32:
                fidelity = "exact"
            elif name in self.copied or scheme.bits == 16:
                fidelity = "rounded"
            outcomes[name] = Outcome(", ".join(dict.fromkeys(labels)), scheme, fidelity)
        return outcomes

    def _runs(self, recipe: MatrixRecipe) -> Iterator[Quantised | None]:
        """None for a part that has no integers, or whose inputs are not the matrix's."""
        step = max(1, _WEIGHTS_AT_A_TIME // recipe.inputs)
        for part in recipe.parts:
            whole = None if self._source.input_map(part.name) else self._unpacked(part.name)
            if whole is None or part.shape[-1] != recipe.inputs:
                yield None
                return
            for first in range(0, len(part.rows), step):
                yield whole.rows(part.narrow(first, step).take).times(part.scale)

    def _fitting(self, recipe: MatrixRecipe) -> Scheme | None:
        """The smallest scheme that holds every part. So parts that differ are widened to int8."""
        schemes = _candidates(recipe, self._asked)
        for run in self._runs(recipe) if schemes else [None]:
            schemes = [scheme for scheme in schemes if run and _fits(run, scheme)]
            if not schemes:
                return None
        return schemes[0]


def expected_schemes(
    blueprint: Blueprint, model: ModelSource, weights: str | None
) -> dict[str, Scheme]:
    """A CopyPlan's, from headers and configs. Only copies to int4 differ from what is rounded."""
    schemes = blueprint.schemes(weights or "int8")
    for name, recipe in blueprint.matrices.items() if weights in (None, "int4") else ():
        sizes = {model.nibble_group_size(part.name) for part in recipe.parts}
        for scheme in _candidates(recipe, weights):
            fitting = (size and _splits(size, recipe.inputs, scheme) for size in sizes)
            if scheme.bits == 4 and all(fitting):
                schemes[name] = scheme
                break
    return schemes


def main_format(blueprint: Blueprint, schemes: Mapping[str, Scheme]) -> str:
    layers = {n: m for n, m in blueprint.matrices.items() if m.role not in TABLES}
    lead = sum(
        m.outputs * m.inputs * (1 if schemes[n].bits == 4 else -1) for n, m in layers.items()
    )
    return "int4" if lead > 0 else "int8"


def _candidates(recipe: MatrixRecipe, asked: str | None) -> list[Scheme]:
    """The schemes into which it may be copied, the smallest first."""
    if recipe.role in ("router", "mapped table"):
        return []
    sizes = [size for size in GROUP_SIZES[:0:-1] if recipe.inputs % size == 0]
    int4 = [Scheme(4, size) for size in (*sizes, GROUP_SIZES[0])]
    # Under int4, export keeps the embedding and the head at int8 itself.
    int8 = [INT8] if asked != "int4" or recipe.role == "table" else []
    return [*(int4 if asked != "int8" else []), *int8]


def _splits(group_size: int, inputs: int, scheme: Scheme) -> bool:
    """Whether each of the scheme's groups lies within one of the checkpoint's."""
    return group_size % scheme.group_size == 0 or group_size >= inputs


def _fits(integers: Quantised, scheme: Scheme) -> bool:
    if not _splits(integers.group_size, integers.values.shape[1], scheme):
        return False
    halves = [integers.scales]
    if scheme.bits == 4:
        halves.append(_offsets(integers, integers.scales))
    if not all(bool(numbers.half().isfinite().all()) for numbers in halves):
        return False
    if scheme.bits == 4:
        return integers.bits <= 4
    if integers.offsets is not None:
        return False
    lowest, highest = torch.aminmax(_centred(integers))
    return bool(lowest >= -128 and highest <= 127)


def _offsets(integers: Quantised, scales: torch.Tensor) -> torch.Tensor:
    offsets = -scales * integers.zeros
    return offsets if integers.offsets is None else offsets + integers.offsets


def _centred(integers: Quantised) -> torch.Tensor:
    zeros = integers.zeros.short().repeat_interleave(integers.group_size, 1)
    return integers.values - zeros[:, : integers.values.shape[1]]


def _stored(integers: Quantised, scheme: Scheme) -> tuple[Arrays, bool]:
    """Values, scales and perhaps offsets, and whether fp16 holds those exactly."""
    inputs = integers.values.shape[1]
    per_group = [integers.scales]
    if scheme.bits == 4:
        # From the scale as it is stored, so that the zero stays where it was.
        per_group.append(_offsets(integers, integers.scales.half().float()))
    is_exact = all(torch.equal(numbers.half().float(), numbers) for numbers in per_group)
    own_groups = torch.arange(0, inputs, scheme.group_size) // integers.group_size
    halves = [numbers.half()[:, own_groups].numpy() for numbers in per_group]
    values = integers.values if scheme.bits == 4 else _centred(integers).to(torch.int8)
    padded = np.pad(values.numpy(), ((0, 0), (0, -inputs % scheme.group_size)))
    return [pack_nibbles(padded) if scheme.bits == 4 else padded, *halves], is_exact
