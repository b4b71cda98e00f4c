"""What an operator's launches are made from."""

from collections.abc import Callable
from dataclasses import dataclass

from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.layout import Layout
from edgespec.backends.cuda.tuning import StepTuning, Tuning
from edgespec.native import binding
from edgespec.native.binding import ABSENT, OperatorRecord

#: The scratch memory starts with counters, which are zero between launches.
COUNTER_BYTES = 64 << 10
#: Their last word is instead a running total of the experts that were read.
EXPERTS_READ_AT = COUNTER_BYTES - 4

_VECTORS = ("norm", "bias", "query_norm", "key_norm", "frequencies")


@dataclass(frozen=True)
class Operands:
    """Device addresses. Zero stands for what an operator does not have."""

    step: int = 0
    scratch: int = 0
    input: int = 0
    residual: int = 0
    weight: int = 0
    norm: int = 0
    bias: int = 0
    query_norm: int = 0
    key_norm: int = 0
    frequencies: int = 0
    up: int = 0
    down: int = 0
    gate_scales: int = 0
    activation_norm: int = 0
    cache: int = 0
    output: int = 0
    predictions: int = 0


@dataclass(frozen=True)
class StepShape:
    """All that launches depend on, besides their operator and its addresses."""

    gpu: Gpu
    rows: int
    #: Slots of the KV cache.
    capacity: int
    cache_bits: int
    tuning: StepTuning
    split_multiprocessors: int
    dense_experts: bool

    @staticmethod
    def of(
        gpu: Gpu, capacity: int, cache_bits: int, dense_experts: bool = False
    ) -> "Callable[[Tuning, int], StepShape]":
        """A model's shape for each tuning and each of its graphs' rows."""

        def shape(tuning: Tuning, rows: int) -> StepShape:
            choices = tuning.steps[rows], tuning.split_multiprocessors
            return StepShape(gpu, rows, capacity, cache_bits, *choices, dense_experts)

        return shape


class Scratch:
    """Deals out the scratch memory to one operator."""

    def __init__(self, address: int) -> None:
        self._address, self._counter_bytes = address, 0
        self.used_bytes = COUNTER_BYTES

    def take(self, size: int) -> int:
        address = self._address + self.used_bytes
        self.used_bytes += size + -size % 256
        return address

    def counters(self, count: int) -> int:
        address = self._address + self._counter_bytes
        self._counter_bytes += 4 * count
        assert self._counter_bytes <= EXPERTS_READ_AT
        return address


def output_width(op: OperatorRecord) -> int:
    if op.kind == binding.TREE_ATTENTION:
        return int(op.heads * op.head_dim)
    layout = Layout.of_weight(op)
    return layout.inputs if op.kind in (binding.EMBED, binding.SPARSE_EXPERTS) else layout.width


def sizes_of(op: OperatorRecord) -> tuple[object, ...]:
    """All that its launches depend on, besides addresses."""
    e = op.experts
    layouts = Layout.of_weight(op), Layout.of(e.up), Layout.of(e.down)
    return op.kind, op.heads, op.kv_heads, op.head_dim, e.count, e.top_k, *layouts


def weight_offsets(op: OperatorRecord) -> dict[str, int]:
    """By the name of the operand."""
    offsets = {name: getattr(op, name) for name in _VECTORS}
    if op.kind == binding.SPARSE_EXPERTS:
        e = op.experts
        offsets |= {"up": e.up.offset, "down": e.down.offset}
        offsets |= {"gate_scales": e.gate_scales, "activation_norm": e.activation_norm}
    offsets = {name: offset for name, offset in offsets.items() if offset != ABSENT}
    return offsets if op.kind == binding.TREE_ATTENTION else {"weight": op.weight.offset} | offsets
