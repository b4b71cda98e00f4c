"""The graph walk: gives each value a buffer, and each operator a record for native code."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.build_files import BuildFiles
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Embed, Head, Linear, Operator, SparseExperts, TreeAttention
from edgespec.bundle.tensors import Matrix, Tensor, WeightFile
from edgespec.native import binding
from edgespec.native.binding import ABSENT, ExpertsRecord, MatrixRecord, OperatorRecord

PACKED_FILE = "packed.bin"
_PLAN_FILE = "plan.bin"


@dataclass(frozen=True)
class Plan:
    """The operators' records, back to back. Running it needs neither the graph nor onnx."""

    records: bytes
    cache_bits: int

    @property
    def operators(self) -> list[OperatorRecord]:
        starts = range(0, len(self.records), ctypes.sizeof(OperatorRecord))
        return [OperatorRecord.from_buffer_copy(self.records, start) for start in starts]

    @property
    def attentions(self) -> list[OperatorRecord]:
        return [op for op in self.operators if op.kind == binding.TREE_ATTENTION]

    @property
    def experts(self) -> int:
        """Over all layers."""
        return sum(op.experts.count for op in self.operators)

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
        self._offsets: dict[Hashable, int] = {}

    @abstractmethod
    def matrix(self, matrix: Matrix, swiglu: bool) -> MatrixRecord: ...

    @abstractmethod
    def bias(self, bias: Tensor, swiglu: bool) -> int: ...

    def table(self, matrix: Matrix) -> MatrixRecord:
        """An embedding or a head."""
        return self.matrix(matrix, False)

    def expert(self, up: Matrix, down: Matrix, top_k: int) -> tuple[MatrixRecord, MatrixRecord]:
        return self.matrix(up, False), self.matrix(down, False)

    def vector(self, vector: Tensor) -> int:
        return self._place(vector, [self._weights.read(vector)])

    def _place(self, key: Hashable, pieces: Iterable[NDArray[Any]]) -> int:
        if key not in self._offsets:
            self._file.write(bytes(-self._file.tell() % self.alignment))
            self._offsets[key] = self._file.tell()
            for piece in pieces:
                self._file.write(np.ascontiguousarray(piece).data)
        return self._offsets[key]


def make_plan(graph: Graph, packer: Packer) -> Plan:
    last_reader = {name: i for i, op in enumerate(graph.operators) for name in op.reads}
    buffers: dict[str, int] = {}
    records = []
    for index, op in enumerate(graph.operators):
        record = _record(op, packer)
        if not isinstance(op, Embed):
            record.input = buffers[op.input]
        if isinstance(op, Linear | SparseExperts) and op.residual is not None:
            record.residual = buffers[op.residual]
        if not isinstance(op, Head):
            # Chosen before the inputs are released, so that no operator works in place.
            record.output = min(set(range(len(buffers) + 1)) - set(buffers.values()))
            buffers[op.output] = record.output
        buffers = {name: b for name, b in buffers.items() if last_reader.get(name, 0) > index}
        records.append(bytes(record))
    return Plan(b"".join(records), graph.cache_bits)


def _record(op: Operator, packer: Packer) -> OperatorRecord:
    optional = ("residual", "norm", "bias", "query_norm", "key_norm", "frequencies")
    record = OperatorRecord(**dict.fromkeys(optional, ABSENT))
    vectors: dict[str, Tensor | None] = {}
    if isinstance(op, TreeAttention):
        record.kind, record.epsilon, record.scale = binding.TREE_ATTENTION, op.epsilon, op.scale
        record.heads, record.kv_heads, record.head_dim = op.heads, op.kv_heads, op.head_dim
        vectors = {name: getattr(op, name) for name in ("query_norm", "key_norm", "frequencies")}
    elif isinstance(op, Linear):
        record.kind, record.epsilon, record.swiglu = binding.LINEAR, op.epsilon, op.swiglu
        vectors = {"norm": op.norm}
        if op.bias is not None:
            record.bias = packer.bias(op.bias, op.swiglu)
    elif isinstance(op, SparseExperts):
        record.kind, record.epsilon = binding.SPARSE_EXPERTS, op.epsilon
        record.weight, record.experts = packer.matrix(op.router, False), _experts(op, packer)
        vectors = {"norm": op.norm}
    elif isinstance(op, Head):
        record.kind, record.epsilon = binding.HEAD, op.epsilon
        vectors = {"norm": op.norm}
    else:
        record.kind = binding.EMBED
    for name, tensor in vectors.items():
        if tensor is not None:
            setattr(record, name, packer.vector(tensor))
    if isinstance(op, Linear):
        record.weight = packer.matrix(op.weight, op.swiglu)
    elif isinstance(op, Embed | Head):
        record.weight = packer.table(op.weight)
    return record


def _experts(op: SparseExperts, packer: Packer) -> ExpertsRecord:
    """Each expert's two matrices lie together, and so the experts at equal distances."""
    (up, down), *others = (packer.expert(*op.expert(i), op.top_k) for i in range(op.experts))
    gate_scales, activation_norm = (
        ABSENT if vector is None else packer.vector(vector)
        for vector in (op.gate_scales, op.activation_norm)
    )
    stride = others[0][0].offset - up.offset if others else 0
    return ExpertsRecord(
        up, down, stride, gate_scales, activation_norm, op.experts, op.top_k, op.normalise_gates
    )
