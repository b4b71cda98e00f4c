"""An estimate, by arithmetic alone, of a plain step with int4 weights on GPUs that we lack.

python -m benchmarks.gpu_estimate
"""

import math
from dataclasses import dataclass

from edgespec.backends.base import ATTENTION_SPLIT
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.launches import OperatorLaunches, kv_cache_bytes
from edgespec.backends.cuda.operands import Operands, StepShape
from edgespec.backends.cuda.packing import Layout, divide_up
from edgespec.bundle.operators import gate_and_up_group_size
from edgespec.native import binding
from edgespec.native.binding import MatrixRecord, OperatorRecord
from edgespec.selftest.shapes import GROUP_SIZES, SHAPES, Shape

CONTEXT = 2048
#: With the bandwidth on each one's data sheet, in bytes per second.
GPUS = {
    Gpu("AGX Orin", 87, 16, 4 << 20, integrated=True): 204.8e9,
    Gpu("RTX 4090", 89, 128, 72 << 20, integrated=False): 1008e9,
}
MODELS = ("qwen3-1.7b", "qwen3-8b")


@dataclass(frozen=True)
class Estimate:
    bytes_read: int
    launches: int
    blocks: int
    #: The blocks that have work in each operator's main kernel.
    working_blocks: dict[str, int]


def estimate(shape: Shape, gpu: Gpu) -> Estimate:
    step = StepShape(gpu, rows=1, capacity=CONTEXT + ATTENTION_SPLIT, cache_bits=16)
    # Every step starts with the launch that keeps the last path.
    bytes_read, launches, blocks, working = 0, 1, shape.layers * shape.kv_heads, {}
    for name, op in _operators(shape).items():
        repeats = 1 if op.kind in (binding.EMBED, binding.HEAD) else shape.layers
        made = OperatorLaunches(op, Operands(), step).launches
        launches += repeats * len(made)
        blocks += repeats * sum(math.prod(launch.grid) for launch in made)
        if op.kind == binding.TREE_ATTENTION:
            bytes_read += repeats * kv_cache_bytes(op, CONTEXT, step.cache_bits)
            sharing, *others = made[-1].grid
            working[name] = min(sharing, divide_up(CONTEXT, ATTENTION_SPLIT)) * math.prod(others)
        elif op.kind != binding.EMBED:
            bytes_read += repeats * Layout.of(op.weight).nbytes
            working[name] = math.prod(made[0].grid)
    return Estimate(bytes_read, launches, blocks, working)


def _operators(shape: Shape) -> dict[str, OperatorRecord]:
    def product(
        kind: int, outputs: int, inputs: int, bits: int = 4, group_size: int = 0
    ) -> OperatorRecord:
        matrix = MatrixRecord(0, bits, group_size or GROUP_SIZES[bits], outputs, inputs)
        return OperatorRecord(kind, weight=matrix)

    coarse = gate_and_up_group_size(4, shape.hidden)
    heads = {name: getattr(shape, name) for name in ("heads", "kv_heads", "head_dim")}
    return {
        "embed": product(binding.EMBED, shape.vocab_size, shape.hidden, bits=8),
        "QKV": product(binding.LINEAR, shape.qkv_width, shape.hidden),
        "attention": OperatorRecord(binding.TREE_ATTENTION, **heads),
        "output": product(binding.LINEAR, shape.hidden, shape.heads * shape.head_dim),
        "gate and up": product(binding.LINEAR, 2 * shape.inner, shape.hidden, group_size=coarse),
        "down": product(binding.LINEAR, shape.hidden, shape.inner),
        "head": product(binding.HEAD, shape.vocab_size, shape.hidden, bits=8),
    }


def table() -> str:
    lines = [
        "| Model | GPU | GB read | Launches | Blocks | Fewest blocks of an operator | Least ms |",
        "|---|---|---|---|---|---|---|",
    ]
    for model in MODELS:
        for gpu, bandwidth in GPUS.items():
            step = estimate(SHAPES[model], gpu)
            cells = (
                model,
                f"{gpu.name}, {gpu.multiprocessors} SMs",
                f"{step.bytes_read / 1e9:.2f}",
                step.launches,
                step.blocks,
                min(step.working_blocks.values()),
                f"{1e3 * step.bytes_read / bandwidth:.1f}",
            )
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(f"An estimate at {CONTEXT} tokens of context. Nothing here was measured.\n\n{table()}")
