"""The graph walk: gives each value a buffer, and each operator a record for native code."""

from typing import Protocol

from edgespec.bundle.operators import (
    Embed,
    Graph,
    Head,
    Linear,
    Operator,
    TreeAttention,
    values_read_by,
)
from edgespec.bundle.tensors import Matrix, Tensor
from edgespec.native import binding
from edgespec.native.binding import ABSENT, MatrixRecord, OperatorRecord


class Packer(Protocol):
    """Lays weights out for one device, and says where each went. A tied tensor is laid out once."""

    def matrix(self, matrix: Matrix, swiglu: bool) -> MatrixRecord: ...

    def bias(self, bias: Tensor, swiglu: bool) -> int: ...

    def vector(self, vector: Tensor) -> int: ...


def make_plan(graph: Graph, packer: Packer) -> bytes:
    last_reader = {name: i for i, op in enumerate(graph.operators) for name in values_read_by(op)}
    buffers: dict[str, int] = {}
    records = []
    for index, op in enumerate(graph.operators):
        record = _record(op, packer)
        if not isinstance(op, Embed):
            record.input = buffers[op.input]
        if isinstance(op, Linear) and op.residual is not None:
            record.residual = buffers[op.residual]
        if not isinstance(op, Head):
            # Chosen before the inputs are released, so that no operator works in place.
            record.output = min(set(range(len(buffers) + 1)) - set(buffers.values()))
            buffers[op.output] = record.output
        buffers = {name: b for name, b in buffers.items() if last_reader.get(name, 0) > index}
        records.append(bytes(record))
    return b"".join(records)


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
    elif isinstance(op, Head):
        record.kind, record.epsilon = binding.HEAD, op.epsilon
        vectors = {"norm": op.norm}
    else:
        record.kind = binding.EMBED
    for name, tensor in vectors.items():
        if tensor is not None:
            setattr(record, name, packer.vector(tensor))
    if not isinstance(op, TreeAttention):
        record.weight = packer.matrix(op.weight, bool(record.swiglu))
    return record
