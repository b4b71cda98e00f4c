"""The tensors of each plugin. The engine's graph, the plugins and the bindings all follow this.

An engine holds no weights: each matrix and vector is an input, at its place in the one packed
allocation. The KV cache and the scratch memory are inputs too, and plugins write them in place.
Their shapes name only their first words, so that TensorRT never allocates or copies anything of
their size, and one engine serves every context.
"""

import ctypes
from dataclasses import dataclass

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.launches import COUNTER_BYTES, LOGIT_ROWS
from edgespec.backends.cuda.memory import output_width, weight_offsets
from edgespec.backends.cuda.packing import Layout
from edgespec.native import binding
from edgespec.native.binding import ABSENT, OperatorRecord
from edgespec.tree import TOP_K

NAMESPACE, PLUGIN_VERSION = "edgespec", "1"
PLUGIN_NAMES = {
    binding.EMBED: "Embed",
    binding.LINEAR: "Linear",
    binding.TREE_ATTENTION: "TreeAttention",
    binding.HEAD: "Head",
}
#: The two sizes that are chosen when the engine runs.
ROWS, CAPACITY = "rows", "capacity"
MOST_CAPACITY = 1 << 21


@dataclass(frozen=True)
class Slot:
    """int32, unless it `is_float`."""

    shape: tuple[int | str, ...]
    is_float: bool = False


def input_slots(op: OperatorRecord) -> dict[str, Slot]:
    """In order, by the names of `Operands`. The first has a row for each row of the step."""
    layout, width = Layout.of(op.weight, op.swiglu), output_width(op)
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
    for name in weight_offsets(op):
        if name == "weight":
            slots[name] = Slot((layout.tiles, layout.chunks * layout.record_bytes // 4))
        else:
            slots[name] = Slot((lengths.get(name, op.head_dim),), is_float=True)
    return slots


def output_slots(op: OperatorRecord) -> dict[str, Slot]:
    if op.kind != binding.HEAD:
        return {"output": Slot((ROWS, output_width(op)), is_float=True)}
    logits = Slot((LOGIT_ROWS, output_width(op)), is_float=True)
    return {"output": logits, "predictions": Slot((ROWS, 2 * TOP_K))}


def weight_name(offset: int) -> str:
    return f"weights_at_{offset}"


def cache_name(layer: int) -> str:
    return f"cache_{layer}"
