"""An encoder's operations as launches of kernels/cuda/encoder_*.cuh."""

import ctypes
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Launch
from edgespec.bundle.encoder import ops
from edgespec.bundle.encoder.graph import EncoderGraph
from edgespec.bundle.tensors import Matrix, Tensor
from edgespec.errors import BackendError

#: The kernels' own sizes. A head is padded to the first that holds it.
HEAD_SIZES = (32, 64, 80, 128)
_VALUE_THREADS, _WARP = 256, 32
_DENSE_THREADS, _DENSE_TILE, _DENSE_STAGES, _CHUNK_BYTES = 256, 128, 3, 64
_FULL_THREADS, _FULL_TILE = 128, 64
_MAPPINGS = ["Affine", "gelu", "gelu_tanh", "relu", "silu"]
_MAPPINGS += ["Clip", "Add", "Multiply", "Rope", "mean"]


def operand_bits(graph: EncoderGraph) -> int:
    return 32 if graph.weights == "fp32" else 16


def padded_inputs(matrix: Matrix, bits: int) -> int:
    return matrix.inputs + -matrix.inputs % (8 * _CHUNK_BYTES // bits)


def operand_bytes(graph: EncoderGraph) -> int:
    """The most that one operation hands to the tensor cores."""
    bits, sizes = operand_bits(graph), [1]
    for op in graph.operations:
        rows = graph.most_rows // graph.shapes[op.output].stride
        if isinstance(op, ops.Linear):
            sizes.append(rows * padded_inputs(op.weight, bits))
        elif isinstance(op, ops.Attention):
            sizes.append(3 * rows * op.heads * _head_sizes(graph, op)[1])
    return max(sizes) * bits // 8


@dataclass(frozen=True)
class Launcher:
    """Its fields after the graph are addresses."""

    graph: EncoderGraph
    values: Mapping[str, int]
    weights: Mapping[Matrix | Tensor | None, int]
    operands: int
    factors: int

    def launches(self, sequences: int, rows: int) -> Iterator[Launch]:
        # The value whose operands are at hand. Queries, keys and values all read one.
        converted = None
        for op in self.graph.operations:
            own_rows = sequences * rows // self.graph.shapes[op.output].stride
            if isinstance(op, ops.Linear):
                yield from self._linear(op, own_rows, converts=op.inputs != converted)
                converted = op.inputs
            elif isinstance(op, ops.Attention):
                yield from self._attention(op, sequences, own_rows // sequences)
                converted = None
            elif isinstance(op, ops.Norm):
                yield self._norm(op, own_rows)
            else:
                yield self._map(op, own_rows)

    def _linear(self, op: ops.Linear, rows: int, *, converts: bool) -> Iterator[Launch]:
        bits, matrix = operand_bits(self.graph), op.weight
        padded = padded_inputs(matrix, bits)
        if converts:
            places = self.values[op.inputs[0]], self.operands, self.factors
            given = arguments.OperandArguments(*places, rows, matrix.inputs, padded)
            yield _by_runs(f"encoder_operands<{bits}>", given)
        dense = arguments.DenseArguments(
            *(self.operands, self.weights[matrix], self.factors, self.weights[op.bias]),
            *(self.values[op.output], rows, matrix.outputs, padded * bits // 8 // _CHUNK_BYTES),
        )
        grid = -(-matrix.outputs // _DENSE_TILE), -(-rows // _DENSE_TILE), 1
        shared = _DENSE_STAGES * 2 * _DENSE_TILE * (_CHUNK_BYTES + 16)
        yield Launch(f"encoder_linear<{bits}>", grid, _DENSE_THREADS, shared, dense, False)

    def _attention(self, op: ops.Attention, sequences: int, rows: int) -> Iterator[Launch]:
        bits, (size, padded) = operand_bits(self.graph), _head_sizes(self.graph, op)
        runs, head_bytes = sequences * rows * op.heads, padded * bits // 8
        places = [self.operands + index * runs * head_bytes for index in range(3)]
        for name, place in zip(op.inputs, places, strict=False):
            given = arguments.OperandArguments(self.values[name], place, 0, runs, size, padded)
            yield _by_runs(f"encoder_operands<{bits}>", given)
        mask = self.values[op.inputs[3]] if op.inputs[3:] else 0
        full = arguments.FullAttentionArguments(
            *places, mask, self.values[op.output], rows, op.heads, size, op.scale, ops.MASKED_SCORE
        )
        grid = -(-rows // _FULL_TILE), op.heads, sequences
        shared = 2 * _FULL_TILE * (head_bytes + 16)
        yield Launch(f"encoder_attend<{bits}, {padded}>", grid, _FULL_THREADS, shared, full, False)

    def _norm(self, op: ops.Norm, rows: int) -> Launch:
        runs = rows * self.graph.shapes[op.output].width // op.size
        given = arguments.RunNormArguments(
            *(self.values[op.inputs[0]], self.weights[op.gain], self.weights[op.bias]),
            *(self.values[op.output], runs, op.size, op.centred, op.epsilon),
        )
        return _by_runs("encoder_norm", given)

    def _map(self, op: ops.Operation, rows: int) -> Launch:
        width, mapping = self.graph.shapes[op.output].width, type(op).__name__
        given = arguments.MapArguments(
            *(self.values[name] for name in op.inputs),
            output=self.values[op.output],
            count=rows * width,
            width=width,
        )
        if isinstance(op, ops.Affine):
            given.second, given.third = self.weights[op.gain], self.weights[op.bias]
        elif isinstance(op, ops.Activation):
            mapping = op.function
        elif isinstance(op, ops.Clip):
            given.low, given.high = op.bounds
        elif isinstance(op, ops.Rope):
            given.span, given.pairs = op.span, self.graph.shapes[op.inputs[1]].width
        elif isinstance(op, ops.Merge):
            # Joining rows is only a copy.
            mapping, given.span = "mean" if op.mean else "Affine", op.count
        given.mapping = _MAPPINGS.index(mapping)
        grid = -(-given.count // (4 * _VALUE_THREADS)), 1, 1
        return Launch("encoder_map", grid, _VALUE_THREADS, 0, given, False)


def _by_runs(kernel: str, given: ctypes.Structure) -> Launch:
    grid = -(-given.runs // (_VALUE_THREADS // _WARP)), 1, 1
    return Launch(kernel, grid, _VALUE_THREADS, 0, given, False)


def _head_sizes(graph: EncoderGraph, op: ops.Attention) -> tuple[int, int]:
    """As it is, and padded."""
    size = graph.shapes[op.output].width // op.heads
    if size > HEAD_SIZES[-1]:
        raise BackendError(
            f"The encoder's heads have {size} channels, and the cuda backend takes up to "
            f"{HEAD_SIZES[-1]}; choose another --backend."
        )
    return size, next(each for each in HEAD_SIZES if each >= size)
