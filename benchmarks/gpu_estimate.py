"""An estimate, by arithmetic alone, of a plain step with int4 weights on GPUs that we lack.

python -m benchmarks.gpu_estimate
"""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.layout import FLOAT_BYTES, TILE_OUTPUTS, Layout
from edgespec.backends.cuda.memory import cache_bytes_per_step
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.cuda.operators import OperatorLaunches, links_of
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.plan import Plan
from edgespec.bundle.ops import Head, Linear
from edgespec.bundle.tensors import Matrix, Tensor
from edgespec.device.board import JETSONS
from edgespec.selftest.random_model import RandomModel
from edgespec.selftest.shapes import SHAPES, Shape

CONTEXT = 2048
_ORIN = JETSONS["agx-orin-64gb"]
#: With the bandwidth on each one's data sheet, in bytes per second.
GPUS = {
    replace(Gpu.of(_ORIN), name="AGX Orin"): _ORIN.bandwidth,
    Gpu("RTX 4090", 89, 128, 128, 100 << 10, 72 << 20, integrated=False): 1008e9,
}
MODELS = ("qwen3-1.7b", "qwen3-8b")
#: Only for the Orin. Gemma 4 lacks its per-layer table, of which a step reads one row.
FAMILIES = ("qwen3.5-0.8b", "qwen3.5-4b", "gemma3-1b", "gemma4-e2b", "lfm2-1.2b")

_MAIN_KERNELS = ("linear", "head", "attend", "delta_net")
_TAPS, _DRAFT_VOCABULARY = 3, 32_000
# One keeps the last path, and two choose the token.
_OTHER_LAUNCHES = 3


@dataclass(frozen=True)
class Estimate:
    #: A recurrent state counts twice, since a step also writes it.
    bytes_read: int
    #: A greedy step reads only the high nibbles of the head.
    greedy_bytes_read: int
    launches: int
    #: The blocks of the main kernel of each product, attention and DeltaNet.
    working_blocks: dict[str, int]


class _Weightless(RandomModel):
    """Its matrices are in no file."""

    def _new_matrix(
        self, outputs: int, inputs: int, spread: float, bits: int, group_size: int
    ) -> Matrix:
        padded = inputs + -inputs % group_size
        dtype = {4: "int32", 8: "int8"}.get(bits, f"float{bits}")
        values = Tensor("", dtype, (outputs, padded // 8 if bits == 4 else padded), 0)
        groups = Tensor("", "float16", (outputs, padded // group_size), 0)
        return Matrix(bits, group_size, inputs, values, *[groups] * {4: 2, 8: 1}.get(bits, 0))


def weightless_plan(shape: Shape, bits: int = 4) -> Plan:
    with tempfile.TemporaryDirectory() as folder:
        return plan_of(shape.model(Path(folder), bits, kind=_Weightless).graph)


def estimate(shape: Shape, gpu: Gpu) -> Estimate:
    plan = weightless_plan(shape)
    step = StepShape.of(gpu, CONTEXT + KV_BLOCK_TOKENS, plan.cache_bits)(
        Tuning.default(gpu, False), 1
    )
    bytes_read, launches, working = cache_bytes_per_step(plan, CONTEXT), _OTHER_LAUNCHES, {}
    for index, (op, link) in enumerate(zip(plan.operators, links_of(plan), strict=True)):
        made = OperatorLaunches(op, {}, link, step).launches
        launches += len(made)
        if op.kind in (Linear, Head):
            bytes_read += op.weight.bytes
        for launch in (each for each in made if each.kernel.startswith(_MAIN_KERNELS)):
            sharing, *others = launch.grid
            if launch.kernel.startswith("attend"):
                # The step's own row begins another KV block.
                sharing = min(sharing, (op.window or CONTEXT) // KV_BLOCK_TOKENS + 1)
            working[f"{op.kind.__name__} {index}"] = sharing * math.prod(others)
    head = Layout.of(plan.operators[-1].weight)
    low_nibbles = head.tiles * TILE_OUTPUTS * head.chunks * head.chunk_inputs // 2
    return Estimate(bytes_read, bytes_read - low_nibbles, launches, working)


def draft_head_bytes(shape: Shape, gpu: Gpu, rows: int = 8) -> int:
    """What a pass of EAGLE-3 reads: a layer with a second QKV matrix, fc, and a smaller LM head."""
    layer = replace(shape, layers=1, vocab_size=_DRAFT_VOCABULARY)
    qkv = Layout.of(weightless_plan(layer).operators[1].weight)
    fc = replace(qkv, inputs=_TAPS * shape.hidden, outputs=shape.hidden)
    states = rows * (_TAPS + 1) * shape.hidden * FLOAT_BYTES
    return estimate(layer, gpu).bytes_read + qkv.nbytes + fc.nbytes + states


def table() -> str:
    lines = [
        "| Model | GPU | Launches | Fewest blocks of an operator | GB read | Least ms "
        "| GB read, greedy | Least ms, greedy |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for model in (*MODELS, *FAMILIES):
        for gpu, bandwidth in list(GPUS.items())[: 1 if model in FAMILIES else None]:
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
