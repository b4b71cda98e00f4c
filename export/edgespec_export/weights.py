"""Where a family sends the checkpoint's tensors: first to be checked, then to be written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightWriter
from edgespec.errors import ExportError
from edgespec_export.balance import Balance
from edgespec_export.quantise import quantise, scheme_for

# Few enough to stay in the CPU's cache through the passes of a search.
_WEIGHTS_AT_A_TIME = 1 << 18


@dataclass(frozen=True)
class Part:
    """A tensor of the checkpoint, and the length that `rows_field` of the config gives it."""

    name: str
    rows: int
    rows_field: str
    used_rows: int | None = None


class WeightSink(Protocol):
    def matrix(
        self,
        name: str,
        parts: Sequence[Part],
        inputs: int,
        inputs_field: str,
        is_table: bool = False,
    ) -> Matrix:
        """The parts, one below the other."""

    def vector(self, name: str, parts: Sequence[Part]) -> Tensor: ...

    def constant(self, name: str, values: Floats) -> Tensor: ...

    def merge_if_equal(self, name: str, twin: str) -> bool:
        """Makes `name` stand for both, unless the checkpoint has both and they differ."""


class WeightSurvey:
    """Checks names and shapes and adds up sizes, before anything slow starts."""

    def __init__(self, tensors: dict[str, torch.Tensor], weights: str) -> None:
        self._tensors = tensors
        self._weights = weights
        self._unused = set(tensors)
        self.parameters = 0
        self.bytes = 0

    def matrix(
        self,
        name: str,
        parts: Sequence[Part],
        inputs: int,
        inputs_field: str,
        is_table: bool = False,
    ) -> Matrix:
        for part in parts:
            self._check(part, (part.rows, inputs), f"{part.rows_field}, {inputs_field}")
        scheme = scheme_for(self._weights, is_table=is_table)
        outputs = sum(part.used_rows or part.rows for part in parts)
        self.parameters += outputs * inputs
        self.bytes += scheme.bytes_for(outputs, inputs)
        return Matrix(scheme.bits, scheme.group_size, inputs, Tensor(name, "", (outputs,), 0))

    def vector(self, name: str, parts: Sequence[Part]) -> Tensor:
        for part in parts:
            self._check(part, (part.rows,), part.rows_field)
        length = sum(part.rows for part in parts)
        self.parameters += length
        self.bytes += 4 * length
        return Tensor(name, "float32", (length,), 0)

    def constant(self, name: str, values: Floats) -> Tensor:
        return Tensor(name, "float32", values.shape, 0)

    def merge_if_equal(self, name: str, twin: str) -> bool:
        merged = _merge_if_equal(self._tensors, name, twin)
        if merged:
            self._unused.discard(twin)
        return merged

    def check_all_used(self) -> None:
        if self._unused:
            raise ExportError(
                f"The checkpoint has a tensor {min(self._unused)} that its config.json does not "
                "account for; correct config.json, or choose an unmodified architecture."
            )

    def _check(self, part: Part, shape: tuple[int, ...], fields: str) -> None:
        if part.name not in self._tensors:
            raise ExportError(
                f"The checkpoint has no tensor {part.name}, which its config.json calls for; "
                "correct config.json, or download the checkpoint again."
            )
        self._unused.discard(part.name)
        found = tuple(self._tensors[part.name].shape)
        if found != shape:
            raise ExportError(
                f"Tensor {part.name} has the shape {list(found)}, but config.json ({fields}) "
                f"calls for {list(shape)}; correct config.json, or download the checkpoint again."
            )


class WeightExport:
    """Quantises and writes, a few rows at a time. `importance` is keyed by tensor name."""

    def __init__(
        self,
        tensors: dict[str, torch.Tensor],
        weights: str,
        importance: Mapping[str, torch.Tensor],
        balance: Balance,
        writer: WeightWriter,
        written: Callable[[int], None],
    ) -> None:
        self._tensors = tensors
        self._weights = weights
        self._importance = importance
        self._balance = balance
        self._writer = writer
        self._written = written

    def matrix(
        self,
        name: str,
        parts: Sequence[Part],
        inputs: int,
        inputs_field: str,
        is_table: bool = False,
    ) -> Matrix:
        scheme = scheme_for(self._weights, is_table=is_table)
        pieces = []
        for part in parts:
            used = self._tensors[part.name][: part.used_rows]
            step = max(1, _WEIGHTS_AT_A_TIME // inputs)
            for first in range(0, len(used), step):
                rows = self._balance.apply(part.name, used[first : first + step], first)
                _require_finite(part.name, rows)
                pieces.append(quantise(rows, scheme, self._importance.get(part.name)))
                # Values under fp16, and scales and offsets otherwise.
                halves = [torch.from_numpy(a) for a in pieces[-1] if a.dtype == np.float16]
                if not all(map(_is_finite, halves)):
                    raise ExportError(
                        f"Tensor {part.name} has weights too large for {self._weights}; "
                        "export with --weights fp32."
                    )
                self._written(rows.numel())
        tensors = [
            self._writer.write(f"{name}.{suffix}", np.concatenate(arrays))
            for suffix, *arrays in zip(("values", "scales", "offsets"), *pieces, strict=False)
        ]
        return Matrix(scheme.bits, scheme.group_size, inputs, *tensors)

    def vector(self, name: str, parts: Sequence[Part]) -> Tensor:
        for part in parts:
            _require_finite(part.name, self._tensors[part.name])
        values = torch.cat([self._balance.apply(p.name, self._tensors[p.name]) for p in parts])
        self._written(len(values))
        return self.constant(name, values.numpy())

    def constant(self, name: str, values: Floats) -> Tensor:
        return self._writer.write(name, values)

    def merge_if_equal(self, name: str, twin: str) -> bool:
        return _merge_if_equal(self._tensors, name, twin)


def _merge_if_equal(tensors: dict[str, torch.Tensor], name: str, twin: str) -> bool:
    if twin in tensors:
        tensors.setdefault(name, tensors[twin])
    return twin not in tensors or torch.equal(tensors[name], tensors[twin])


def _is_finite(tensor: torch.Tensor) -> bool:
    # One pass, and no copy: NaN and infinity both survive a minimum and a maximum.
    return all(bound.isfinite() for bound in torch.aminmax(tensor))


def _require_finite(name: str, tensor: torch.Tensor) -> None:
    if not _is_finite(tensor):
        raise ExportError(
            f"Tensor {name} holds NaN or infinity; download or save the checkpoint again."
        )
