"""An estimate, by arithmetic alone, of a plain step with int4 weights on GPUs that we lack.

python -m benchmarks.gpu_estimate
"""

import math
from dataclasses import dataclass, replace

from edgespec.backends.base import ATTENTION_SPLIT
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.handover import links_of
from edgespec.backends.cuda.kv_cache import kv_cache_bytes
from edgespec.backends.cuda.launches import OperatorLaunches
from edgespec.backends.cuda.layout import TILE_OUTPUTS, Layout
from edgespec.backends.cuda.operands import Operands, StepShape
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.plan import Plan
from edgespec.bundle.ops import gate_and_up_group_size
from edgespec.device.board import JETSONS
from edgespec.native import binding
from edgespec.native.binding import MatrixRecord, OperatorRecord
from edgespec.selftest.shapes import GROUP_SIZES, SHAPES, Shape

CONTEXT = 2048
_ORIN = JETSONS["agx-orin-64gb"]
#: With the bandwidth on each one's data sheet, in bytes per second.
GPUS = {
    replace(Gpu.of(_ORIN), name="AGX Orin"): _ORIN.bandwidth,
    Gpu("RTX 4090", 89, 128, 128, 100 << 10, 72 << 20, integrated=False): 1008e9,
}
MODELS = ("qwen3-1.7b", "qwen3-8b")

_CACHE_BITS = 16
# One keeps the last path, and two choose the token.
_OTHER_LAUNCHES = 3


@dataclass(frozen=True)
class Estimate:
    bytes_read: int
    #: A greedy step reads only the high nibbles of the head.
    greedy_bytes_read: int
    launches: int
    #: The blocks of each product's and attention's main kernel.
    working_blocks: dict[str, int]


def estimate(shape: Shape, gpu: Gpu) -> Estimate:
    step = StepShape.of(gpu, CONTEXT + ATTENTION_SPLIT, _CACHE_BITS)(Tuning.default(gpu, False), 1)
    operators = _operators(shape)
    links = links_of(Plan(b"".join(map(bytes, operators.values())), _CACHE_BITS))
    bytes_read, launches, working = 0, _OTHER_LAUNCHES, {}
    for (name, op), link in zip(operators.items(), links, strict=True):
        repeats = 1 if op.kind in (binding.EMBED, binding.HEAD) else shape.layers
        made = OperatorLaunches(op, Operands(), link, step).launches
        launches += repeats * len(made)
        if op.kind == binding.TREE_ATTENTION:
            bytes_read += repeats * kv_cache_bytes(op, CONTEXT, _CACHE_BITS)
            sharing, *others = next(each.grid for each in made if each.kernel.startswith("attend"))
            # The step's own row begins another KV block.
            working[name] = min(sharing, CONTEXT // ATTENTION_SPLIT + 1) * math.prod(others)
        elif op.kind != binding.EMBED:
            bytes_read += repeats * Layout.of_weight(op).nbytes
            working[name] = math.prod(made[0].grid)
    head = Layout.of_weight(operators["head"])
    low_nibbles = head.tiles * TILE_OUTPUTS * head.chunks * head.chunk_inputs // 2
    return Estimate(bytes_read, bytes_read - low_nibbles, launches, working)


def _operators(shape: Shape) -> dict[str, OperatorRecord]:
    """With one layer. They all name the same buffer, so each counts as following the last."""

    def product(
        kind: int, outputs: int, inputs: int, bits: int = 4, group_size: int = 0, swiglu: int = 0
    ) -> OperatorRecord:
        matrix = MatrixRecord(0, bits, group_size or GROUP_SIZES[bits], outputs, inputs)
        return OperatorRecord(kind, weight=matrix, swiglu=swiglu)

    coarse = gate_and_up_group_size(4, shape.hidden)
    heads = {name: getattr(shape, name) for name in ("heads", "kv_heads", "head_dim")}
    return {
        "embed": product(binding.EMBED, shape.vocab_size, shape.hidden, bits=8),
        "QKV": product(binding.LINEAR, shape.qkv_width, shape.hidden),
        "attention": OperatorRecord(binding.TREE_ATTENTION, **heads),
        "output": product(binding.LINEAR, shape.hidden, shape.heads * shape.head_dim),
        "gate and up": product(binding.LINEAR, 2 * shape.inner, shape.hidden, 4, coarse, swiglu=1),
        "down": product(binding.LINEAR, shape.hidden, shape.inner),
        "head": product(binding.HEAD, shape.vocab_size, shape.hidden, bits=8),
    }


def table() -> str:
    lines = [
        "| Model | GPU | Launches | Fewest blocks of an operator | GB read | Least ms "
        "| GB read, greedy | Least ms, greedy |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for model in MODELS:
        for gpu, bandwidth in GPUS.items():
            step = estimate(SHAPES[model], gpu)
            cells = [model, f"{gpu.name}, {gpu.multiprocessors} SMs"]
            cells += map(str, [step.launches, min(step.working_blocks.values())])
            for size in (step.bytes_read, step.greedy_bytes_read):
                cells += [f"{size / 1e9:.2f}", f"{1e3 * size / bandwidth:.1f}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(f"An estimate at {CONTEXT} tokens of context. Nothing here was measured.\n\n{table()}")
