"""The tensors of each plugin. The engine's graph, the plugins and the bindings all follow this.

An engine holds no weights: each matrix and vector is an input, at its place in the one packed
allocation. Caches, recurrent states and scratch memory are inputs too, written in place.
Their shapes name only their first words, so that the builder allocates nothing of their size, and
one engine serves every context. TensorRT does not promise to pass an input without copying it, so
each plugin checks that it got our own addresses.

TensorRT drops a node whose output nobody reads, and orders independent nodes as it likes. So every
node has an output, and one that does not read its predecessor's takes that as an input, `after`.
"""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.operands import COUNTER_BYTES
from edgespec.backends.cuda.operators import GPU_OPERATORS
from edgespec.backends.record import Record
from edgespec.bundle.ops import Head, SharedAttention
from edgespec.bundle.ops.fields import Role, has_output
from edgespec.native.binding import OperatorRecord
from edgespec.tree import MAX_TREE_ROWS, STATE_ROWS, TOP_K

NAMESPACE, PLUGIN_VERSION = "edgespec", "1"
#: The two sizes that are chosen when the engine runs.
ROWS, CAPACITY = "rows", "capacity"
#: The engine's output if it has no Head.
LAST = "last"
MOST_CAPACITY = 1 << 21
#: A plugin's fields are single int32s: with NumPy 2, the bindings before 10.16 read an array as
#: its first entry repeated.
FIELD_NAMES = (
    *(f"record_{i}" for i in range(ctypes.sizeof(OperatorRecord) // 4)),
    "cache_bits",
    "after_width",
)


def to_fields(op: Record, cache_bits: int, after_width: int) -> dict[str, int]:
    words = [*np.frombuffer(bytes(op), np.int32).tolist(), cache_bits, after_width]
    return dict(zip(FIELD_NAMES, words, strict=True))


def from_fields(fields: Mapping[str, int]) -> tuple[Record, int, int]:
    *record, cache_bits, after_width = (fields[name] for name in FIELD_NAMES)
    return Record(np.array(record, np.int32).tobytes()), cache_bits, after_width


@dataclass(frozen=True)
class Slot:
    """int32, unless it `is_float`."""

    shape: tuple[int | str, ...]
    is_float: bool = False


def input_slots(op: Record, after_width: int) -> dict[str, Slot]:
    """In order, by the names of `Operands`. The first has a row for each row of the step."""
    values = op.given(Role.VALUE)
    slots = {name: Slot((ROWS, value.width), is_float=True) for name, value in values.items()}
    if not slots:
        # Only its length is used. The tokens are in the step.
        slots[ROWS] = Slot((ROWS,))
    if op.kind.is_recurrent:
        slots["cache"] = Slot((MAX_TREE_ROWS,))
    elif op.kind.cache_name or op.kind is SharedAttention:
        slots["cache"] = Slot((CAPACITY,))
    slots["step"] = Slot((ctypes.sizeof(arguments.Step) // 4,))
    slots["scratch"] = Slot((COUNTER_BYTES // 4,))
    if GPU_OPERATORS[op.kind].uses_states:
        slots["states"] = Slot((STATE_ROWS,), is_float=True)
    # Of a stack, only the first matrix is declared.
    for role in (Role.MATRIX, Role.VECTOR):
        for name, weight in op.given(role).items():
            slots[name] = Slot((weight.bytes // 4,), is_float=role is Role.VECTOR)
    if after_width:
        slots["after"] = Slot((ROWS, after_width), is_float=True)
    return slots


def output_slots(op: Record) -> dict[str, Slot]:
    if op.kind is not Head:
        return {"output": Slot((ROWS, output_width(op)), is_float=True)}
    logits = Slot((MAX_TREE_ROWS, op.output.width), is_float=True)
    return {"output": logits, "predictions": Slot((ROWS, 2 * TOP_K))}


def output_width(op: Record) -> int:
    """Nothing is written to that of an operator without one."""
    return int(op.output.width) if has_output(op.kind) else 1


def weight_name(offset: int) -> str:
    return f"weights_at_{offset}"


def cache_name(number: int) -> str:
    return f"cache_{number}"
