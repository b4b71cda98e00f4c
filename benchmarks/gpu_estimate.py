"""An estimate, by arithmetic alone, of a plain step with int4 weights on GPUs that we lack.

python -m benchmarks.gpu_estimate
"""

import math
from dataclasses import dataclass, replace

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.kv_cache import kv_cache_bytes
from edgespec.backends.cuda.layout import FLOAT_BYTES, TILE_OUTPUTS, Layout
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.cuda.operators import OperatorLaunches, links_of
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import Tuning
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Embed, Head, Linear, Operator, TreeAttention
from edgespec.bundle.ops.fields import Role
from edgespec.bundle.tensors import Matrix, Tensor, gate_and_up_group_size
from edgespec.device.board import JETSONS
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
_TAPS, _DRAFT_VOCABULARY = 3, 32_000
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
    step = StepShape.of(gpu, CONTEXT + KV_BLOCK_TOKENS, _CACHE_BITS)(Tuning.default(gpu, False), 1)
    operators = _operators(shape)
    plan = plan_of(Graph(tuple(operators.values()), _CACHE_BITS))
    bytes_read, launches, working = 0, _OTHER_LAUNCHES, {}
    for name, op, link in zip(operators, plan.operators, links_of(plan), strict=True):
        repeats = 1 if op.kind in (Embed, Head) else shape.layers
        made = OperatorLaunches(op, {}, link, step).launches
        launches += repeats * len(made)
        if op.kind is TreeAttention:
            bytes_read += repeats * kv_cache_bytes(op, CONTEXT, _CACHE_BITS)
            sharing, *others = next(each.grid for each in made if each.kernel.startswith("attend"))
            # The step's own row begins another KV block.
            working[name] = min(sharing, CONTEXT // KV_BLOCK_TOKENS + 1) * math.prod(others)
        elif op.kind is not Embed:
            bytes_read += repeats * op.weight.bytes
            working[name] = math.prod(made[0].grid)
    head = Layout.of(plan.operators[-1].weight)
    low_nibbles = head.tiles * TILE_OUTPUTS * head.chunks * head.chunk_inputs // 2
    return Estimate(bytes_read, bytes_read - low_nibbles, launches, working)


def draft_head_bytes(shape: Shape, gpu: Gpu, rows: int = 8) -> int:
    """What a pass of EAGLE-3 reads: a layer with a second QKV matrix, fc, and a smaller LM head."""
    layer = replace(shape, layers=1, vocab_size=_DRAFT_VOCABULARY)
    qkv = _operators(layer)["QKV"].given(Role.MATRIX)["weight"]
    fc = replace(qkv, inputs=_TAPS * shape.hidden).rows(0, shape.hidden)
    more = sum(Layout.for_packing(matrix).nbytes for matrix in (qkv, fc))
    return estimate(layer, gpu).bytes_read + more + rows * (_TAPS + 1) * shape.hidden * FLOAT_BYTES


def _operators(shape: Shape) -> dict[str, Operator]:
    """With one layer, no residuals, and weights that are in no file."""

    def matrix(outputs: int, inputs: int, bits: int = 4, group_size: int = 0) -> Matrix:
        values = Tensor("", "int8", (outputs, inputs), 0)
        return Matrix(bits, group_size or GROUP_SIZES[bits], inputs, values)

    hidden, vector = shape.hidden, Tensor("", "float32", (1,), 0)
    heads = shape.heads, shape.kv_heads, shape.head_dim
    gate_and_up = matrix(2 * shape.inner, hidden, 4, gate_and_up_group_size(4, hidden))
    return {
        "embed": Embed("a", matrix(shape.vocab_size, hidden, bits=8)),
        "QKV": Linear("a", "b", matrix(shape.qkv_width, hidden)),
        "attention": TreeAttention("b", "c", *heads, 1.0, vector),
        "output": Linear("c", "d", matrix(hidden, shape.heads * shape.head_dim)),
        "gate and up": Linear("d", "e", gate_and_up, swiglu=True),
        "down": Linear("e", "f", matrix(hidden, shape.inner)),
        "head": Head("f", matrix(shape.vocab_size, hidden, bits=8), vector, 0.0),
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
    print(f"An estimate at {CONTEXT} tokens of context. Nothing here was measured.\n\n{table()}\n")
    for name in MODELS:
        orin = next(iter(GPUS))
        head, plain = draft_head_bytes(SHAPES[name], orin), estimate(SHAPES[name], orin)
        print(
            f"{name}: an EAGLE-3 head's pass of 8 rows reads {head / 1e6:.0f} MB, "
            f"{head / plain.bytes_read:.3f} of a plain step, or "
            f"{head / plain.greedy_bytes_read:.3f} of a greedy one"
        )
