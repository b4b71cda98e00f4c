"""Where a family sends the checkpoint's tensors: first to be checked, then to be written."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from edgespec.bundle.tensors import Floats, Matrix, Tensor, WeightFile, WeightWriter
from edgespec.errors import ExportError
from edgespec_export.balance import Balance
from edgespec_export.quantise import FLOAT32, Role, Scheme, quantise, scheme_for

# Few enough to stay in the CPU's cache through the passes of a search.
_WEIGHTS_AT_A_TIME = 1 << 18


@dataclass(frozen=True)
class Part:
    """A tensor of the checkpoint, and the length that `rows_field` of the config gives it."""

    name: str
    rows: int
    rows_field: str
    used_rows: int | None = None
    scale: float = 1.0
    #: Where the tensor holds more than this matrix, or holds it in another order.
    view: "View | None" = None


@dataclass(frozen=True)
class View:
    stored_shape: tuple[int, ...]
    #: From the tensor to [rows, inputs].
    take: Callable[[torch.Tensor], torch.Tensor]


class WeightSink(Protocol):
    def matrix(
        self,
        name: str,
        parts: Sequence[Part],
        inputs: int,
        inputs_field: str,
        role: Role = "other",
        reads: str | None = None,
    ) -> Matrix:
        """The parts, one below the other. `reads` names the gain of the norm before them."""

    def router(self, name: str, part: Part, inputs: int, mean_of: Sequence[Matrix]) -> Matrix:
        """In float32. Any matrices in `mean_of` add one row: the mean of theirs, as stored."""

    def has(self, name: str) -> bool: ...

    def skip(self, name: str) -> None:
        """The checkpoint may have this tensor, which the model does not use."""

    def vector(self, name: str, parts: Sequence[Part]) -> Tensor: ...

    def repeated(self, name: str, part: Part, count: int) -> Tensor:
        """A tensor of one number, `count` times."""

    def constant(self, name: str, values: Floats) -> Tensor: ...

    def merge_if_equal(self, name: str, twin: str) -> bool:
        """Makes `name` stand for both, unless the checkpoint has both and they differ."""


class WeightSurvey:
    """Checks names and shapes and adds up sizes, before anything slow starts.

    `spellings` gives the config's own name for a field, and `field_behind` the field that decides
    whether a tensor exists.
    """

    def __init__(
        self,
        tensors: dict[str, torch.Tensor],
        weights: str,
        spellings: Mapping[str, str],
        field_behind: Callable[[str], str],
    ) -> None:
        self._tensors = tensors
        self._weights = weights
        self._spellings, self._field_behind = spellings, field_behind
        self._unused = set(tensors)
        self.parameters = 0
        self.bytes = 0

    def matrix(
        self,
        name: str,
        parts: Sequence[Part],
        inputs: int,
        inputs_field: str,
        role: Role = "other",
        reads: str | None = None,
    ) -> Matrix:
        for part in parts:
            shape = part.view.stored_shape if part.view else (part.rows, inputs)
            self._check(part, shape, f"{part.rows_field}, {inputs_field}")
        scheme = scheme_for(self._weights, role, inputs)
        outputs = sum(part.used_rows or part.rows for part in parts)
        self.parameters += outputs * inputs
        self.bytes += scheme.bytes_for(outputs, inputs)
        return Matrix(scheme.bits, scheme.group_size, inputs, Tensor(name, "int8", (outputs,), 0))

    def router(self, name: str, part: Part, inputs: int, mean_of: Sequence[Matrix]) -> Matrix:
        self._check(part, (part.rows, inputs), f"{part.rows_field}, hidden_size")
        self.parameters += part.rows * inputs
        self.bytes += FLOAT32.bytes_for(part.rows + 1, inputs)
        return Matrix(32, FLOAT32.group_size, inputs, Tensor(name, "float32", (part.rows,), 0))

    def has(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, parts: Sequence[Part]) -> Tensor:
        for part in parts:
            self._check(part, (part.rows,), part.rows_field)
        length = sum(part.rows for part in parts)
        self.parameters += length
        self.bytes += 4 * length
        return Tensor(name, "float32", (length,), 0)

    def repeated(self, name: str, part: Part, count: int) -> Tensor:
        return self.vector(name, [part])

    def constant(self, name: str, values: Floats) -> Tensor:
        return Tensor(name, "float32", values.shape, 0)

    def merge_if_equal(self, name: str, twin: str) -> bool:
        merged = _merge_if_equal(self._tensors, name, twin)
        if merged:
            self._unused.discard(twin)
        return merged

    def skip(self, name: str) -> None:
        self._unused.discard(name)

    def check_all_used(self) -> None:
        if self._unused:
            name = min(self._unused)
            raise ExportError(
                f"The checkpoint has a tensor {name} that its {self._config_for(name)} does not "
                "account for; correct config.json, or choose an unmodified architecture."
            )

    def _config_for(self, tensor: str) -> str:
        return f"config.json ({self._spell(self._field_behind(tensor))})"

    def _spell(self, fields: str) -> str:
        return re.sub(r"\w+", lambda word: self._spellings.get(word[0], word[0]), fields)

    def _check(self, part: Part, shape: tuple[int, ...], fields: str) -> None:
        if part.name not in self._tensors:
            raise ExportError(
                f"The checkpoint has no tensor {part.name}, which its "
                f"{self._config_for(part.name)} calls for; "
                "correct config.json, or download the checkpoint again."
            )
        self._unused.discard(part.name)
        found = tuple(self._tensors[part.name].shape)
        if found != shape:
            raise ExportError(
                f"Tensor {part.name} has the shape {list(found)}, but config.json "
                f"({self._spell(fields)}) calls for {list(shape)}; "
                "correct config.json, or download the checkpoint again."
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
        role: Role = "other",
        reads: str | None = None,
    ) -> Matrix:
        scheme = scheme_for(self._weights, role, inputs)
        return self._write(name, scheme, inputs, self._quantise(parts, inputs, scheme, reads))

    def router(self, name: str, part: Part, inputs: int, mean_of: Sequence[Matrix]) -> Matrix:
        pieces = self._quantise([part], inputs, FLOAT32, None)
        if mean_of:
            stored = WeightFile(self._writer.path)
            means = [stored.dequantise(matrix).mean(0, dtype=np.float64) for matrix in mean_of]
            pieces.append(quantise(torch.tensor(np.mean(means, axis=0, keepdims=True)), FLOAT32))
        return self._write(name, FLOAT32, inputs, pieces)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def skip(self, name: str) -> None:
        """Only the survey minds."""

    def _quantise(
        self, parts: Sequence[Part], inputs: int, scheme: Scheme, reads: str | None
    ) -> list[list[NDArray[Any]]]:
        pieces = []
        for part in parts:
            stored = self._tensors[part.name]
            used = part.view.take(stored) if part.view else stored[: part.used_rows]
            importance = self._importance.get(reads or part.name)
            step = max(1, _WEIGHTS_AT_A_TIME // inputs)
            for first in range(0, len(used), step):
                rows = self._balance.apply(part.name, used[first : first + step], first)
                _require_finite(part.name, rows)
                rows = rows if part.scale == 1 else rows * part.scale
                pieces.append(quantise(rows, scheme, importance))
                # Values under fp16, and scales and offsets otherwise.
                halves = [torch.from_numpy(a) for a in pieces[-1] if a.dtype == np.float16]
                if not all(map(_is_finite, halves)):
                    raise ExportError(
                        f"Tensor {part.name} has weights too large for {self._weights}; "
                        "export with --weights fp32."
                    )
                self._written(rows.numel())
        return pieces

    def _write(
        self, name: str, scheme: Scheme, inputs: int, pieces: list[list[NDArray[Any]]]
    ) -> Matrix:
        tensors = [
            self._writer.write(f"{name}.{suffix}", np.concatenate(arrays))
            for suffix, *arrays in zip(("values", "scales", "offsets"), *pieces, strict=False)
        ]
        return Matrix(scheme.bits, scheme.group_size, inputs, *tensors)

    def vector(self, name: str, parts: Sequence[Part]) -> Tensor:
        for part in parts:
            _require_finite(part.name, self._tensors[part.name])
        values = torch.cat(
            [self._balance.apply(p.name, self._tensors[p.name]) * p.scale for p in parts]
        )
        self._written(len(values))
        return self.constant(name, values.numpy())

    def repeated(self, name: str, part: Part, count: int) -> Tensor:
        _require_finite(part.name, self._tensors[part.name])
        self._written(1)
        return self.constant(name, np.full(count, float(self._tensors[part.name]), np.float32))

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
