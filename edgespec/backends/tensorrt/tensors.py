"""The tensors of each plugin. The engine's graph, the plugins and the bindings all follow this.

An engine holds no weights: each matrix and vector is an input, at its place in the one packed
allocation. The KV cache and the scratch memory are inputs too, and plugins write them in place.
Their shapes name only their first words, so that the builder allocates nothing of their size, and
one engine serves every context. TensorRT does not promise to pass an input without copying it, so
each plugin checks that it got our own addresses.
"""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.layout import Layout
from edgespec.backends.cuda.operands import COUNTER_BYTES, output_width, weight_offsets
from edgespec.native import binding
from edgespec.native.binding import ABSENT, OperatorRecord
from edgespec.tree import MAX_TREE_ROWS, TOP_K

NAMESPACE, PLUGIN_VERSION = "edgespec", "1"
PLUGIN_NAMES = {
    binding.EMBED: "Embed",
    binding.LINEAR: "Linear",
    binding.TREE_ATTENTION: "TreeAttention",
    binding.SPARSE_EXPERTS: "SparseExperts",
    binding.HEAD: "Head",
}
#: The two sizes that are chosen when the engine runs.
ROWS, CAPACITY = "rows", "capacity"
MOST_CAPACITY = 1 << 21
#: A plugin's fields are single int32s: with NumPy 2, the bindings before 10.16 read an array as
#: its first entry repeated.
FIELD_NAMES = (*(f"record_{i}" for i in range(ctypes.sizeof(OperatorRecord) // 4)), "cache_bits")


def to_fields(op: OperatorRecord, cache_bits: int) -> dict[str, int]:
    words = [*np.frombuffer(bytes(op), np.int32).tolist(), cache_bits]
    return dict(zip(FIELD_NAMES, words, strict=True))


def from_fields(fields: Mapping[str, int]) -> tuple[OperatorRecord, int]:
    *record, cache_bits = (fields[name] for name in FIELD_NAMES)
    return OperatorRecord.from_buffer_copy(np.array(record, np.int32).tobytes()), cache_bits


@dataclass(frozen=True)
class Slot:
    """int32, unless it `is_float`."""

    shape: tuple[int | str, ...]
    is_float: bool = False


def input_slots(op: OperatorRecord) -> dict[str, Slot]:
    """In order, by the names of `Operands`. The first has a row for each row of the step."""
    layout, width = Layout.of_weight(op), output_width(op)
    if op.kind == binding.EMBED:
        # Only its length is used. The tokens are in the step.
        slots = {"input": Slot((ROWS,))}
    elif op.kind == binding.TREE_ATTENTION:
        qkv = Slot((ROWS, (op.heads + 2 * op.kv_heads) * op.head_dim), is_float=True)
        slots = {"input": qkv, "cache": Slot((CAPACITY,))}
    else:
        slots = {"input": Slot((ROWS, layout.inputs), is_float=True)}
    if op.residual != ABSENT:
        slots["residual"] = Slot((ROWS, width), is_float=True)
    slots["step"] = Slot((ctypes.sizeof(arguments.Step) // 4,))
    slots["scratch"] = Slot((COUNTER_BYTES // 4,))
    lengths = {"norm": layout.inputs, "bias": layout.outputs, "frequencies": op.head_dim // 2}
    e = op.experts
    lengths |= {"gate_scales": e.count, "activation_norm": e.down.inputs}
    # Of experts, only the first is declared.
    matrices = {"weight": layout, "up": Layout.of(e.up), "down": Layout.of_down(e)}
    for name in weight_offsets(op):
        if matrix := matrices.get(name):
            slots[name] = Slot((matrix.tiles, matrix.tile_bytes // 4))
        else:
            slots[name] = Slot((lengths.get(name, op.head_dim),), is_float=True)
    return slots


def output_slots(op: OperatorRecord) -> dict[str, Slot]:
    if op.kind != binding.HEAD:
        return {"output": Slot((ROWS, output_width(op)), is_float=True)}
    logits = Slot((MAX_TREE_ROWS, output_width(op)), is_float=True)
    return {"output": logits, "predictions": Slot((ROWS, 2 * TOP_K))}


def weight_name(offset: int) -> str:
    return f"weights_at_{offset}"


def cache_name(layer: int) -> str:
    return f"cache_{layer}"
