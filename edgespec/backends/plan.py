"""Gives each value of a graph a buffer, and each operator a record for native code."""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.record import Record
from edgespec.bundle.graph import Graph, Taps
from edgespec.bundle.ops import Embed, Head, Input, Operator, SparseExperts, Tap, TreeAttention
from edgespec.bundle.ops.fields import Role, has_output
from edgespec.bundle.tensors import BORROWED, Matrix, Tensor, WeightFile, is_borrowed
from edgespec.native.binding import ABSENT, MatrixRecord, OperatorRecord, ValueRecord, VectorRecord

PACKED_FILE = "packed.bin"
_PLAN_FILE = "plan.bin"


@dataclass(frozen=True)
class Plan:
    """The operators' records, back to back. Running it needs neither the graph nor onnx."""

    records: bytes
    cache_bits: int

    @functools.cached_property
    def operators(self) -> list[Record]:
        size = ctypes.sizeof(OperatorRecord)
        return [Record(self.records[at : at + size]) for at in range(0, len(self.records), size)]

    @property
    def with_caches(self) -> list[Record]:
        return [op for op in self.operators if op.kind.cache_name]

    @property
    def attentions(self) -> list[Record]:
        return [op for op in self.operators if op.kind is TreeAttention]

    @property
    def recurrent(self) -> list[Record]:
        return [op for op in self.operators if op.kind.is_recurrent]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.recurrent)

    @property
    def experts(self) -> int:
        """Over all layers."""
        return sum(op.experts for op in self.operators if op.kind is SparseExperts)

    @property
    def vocab_size(self) -> int:
        """Of its logits. 0 if it has none."""
        return self.operators[-1].output.width if self.operators[-1].kind is Head else 0

    @property
    def embedded_ids(self) -> int:
        """Token ids lie below this. Without an Embed, they are not read."""
        return min((op.weight.outputs for op in self.operators if op.kind is Embed), default=2**31)

    @property
    def state_width(self) -> int:
        """Of the hidden states, as far as it reads or writes them."""
        inputs = [op.column + op.width for op in self.operators if op.kind is Input]
        taps = [op.column + op.input.width for op in self.operators if op.kind is Tap]
        return max(inputs + taps, default=0)

    @property
    def is_bidirectional(self) -> bool:
        return any(op.bidirectional for op in self.attentions)

    @property
    def is_ordinary_model(self) -> bool:
        """Whether it needs nothing from a target."""
        offsets = [each.offset for op in self.operators for each in op.weights.values()]
        return self.vocab_size > 0 and not self.state_width and max(offsets) < BORROWED

    def with_taps(self, taps: Taps) -> "Plan":
        records = list(self.operators)
        for at, reader, column in taps.places([op.kind for op in records]):
            value = {"input": self.operators[reader].input}
            records.insert(at, Record.of(Tap("", column, taps.scale), ABSENT, value))
        return Plan(b"".join(map(bytes, records)), self.cache_bits)

    def write(self, folder: Path) -> None:
        (folder / _PLAN_FILE).write_bytes(bytes([self.cache_bits]) + self.records)

    @staticmethod
    def read(files: BuildFiles) -> "Plan":
        data = files.read(_PLAN_FILE)
        return Plan(data[1:], data[0])


class Packer(ABC):
    """Lays weights out for one device, and says where each went. A tied tensor is laid out once."""

    alignment: int

    def __init__(self, weights: WeightFile, file: BinaryIO) -> None:
        self._weights = weights
        self._file = file
        self._places: dict[Hashable, tuple[int, int]] = {}

    def pack(self, op: Operator) -> dict[str, Any]:
        """Its vectors and matrices, by field, unless they are borrowed.

        The matrices of its stacks take turns, so that all parts of an expert lie together.
        """
        vectors, matrices = (
            {name: weight for name, weight in op.given(role).items() if not is_borrowed(weight)}
            for role in (Role.VECTOR, Role.MATRIX)
        )
        places: dict[str, Any] = {
            name: self._vector(op, name, vector) for name, vector in vectors.items()
        }
        counts = dict.fromkeys(matrices, 1) | op.stacks
        for index in range(max(counts.values(), default=0)):
            for name in (name for name in matrices if index < counts[name]):
                rows = matrices[name].outputs // counts[name]
                part = self._matrix(op, name, matrices[name].rows(index * rows, rows))
                first = places.setdefault(name, part)
                first.count = index + 1
                if index == 1:
                    first.stride = part.offset - first.offset
        return places

    @abstractmethod
    def _matrix(self, op: Operator, field: str, matrix: Matrix) -> MatrixRecord:
        """Leaves the count and the stride at 0."""

    def _vector(self, op: Operator, field: str, vector: Tensor) -> VectorRecord:
        return VectorRecord(*self._place(vector, [self._weights.read(vector)]))

    def _place(self, key: Hashable, pieces: Iterable[NDArray[Any]]) -> tuple[int, int]:
        """The offset and the bytes."""
        if key not in self._places:
            self._file.write(bytes(-self._file.tell() % self.alignment))
            offset = self._file.tell()
            for piece in pieces:
                self._file.write(np.ascontiguousarray(piece).data)
            self._places[key] = offset, self._file.tell() - offset
        return self._places[key]


def make_plan(graph: Graph, packer: Packer, target: Plan | None = None) -> Plan:
    """`target` has the weights that the graph borrows."""
    lending = [op for op in target.operators if op.kind is not Tap] if target else []
    last_reader = {name: i for i, op in enumerate(graph.operators) for name in op.reads}
    live: dict[str, ValueRecord] = {}
    records = []
    for index, op in enumerate(graph.operators):
        places = {field: live[name] for field, name in op.given(Role.VALUE).items()}
        if index in graph.lenders:
            places |= _borrowed_places(lending[graph.lenders[index]])
        buffer = ABSENT
        if has_output(type(op)):
            # Chosen before the inputs are released, so that no operator works in place.
            buffer = min(set(range(len(live) + 1)) - {value.buffer for value in live.values()})
            live[op.output] = ValueRecord(buffer, op.output_width)
        live = {name: value for name, value in live.items() if last_reader.get(name, 0) > index}
        records.append(bytes(Record.of(op, buffer, places | packer.pack(op))))
    return Plan(b"".join(records), graph.cache_bits)


def _borrowed_places(lender: Record) -> dict[str, Any]:
    places = Record(bytes(lender)).weights
    for place in places.values():
        place.offset += BORROWED
    return places
