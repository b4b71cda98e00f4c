"""What an operator's launches are made from."""

from dataclasses import dataclass

from edgespec.backends.cuda.driver import Gpu

#: The scratch memory starts with counters, which are zero between launches.
COUNTER_BYTES = 64 << 10
#: Their last word is instead a running total of the experts that were read.
EXPERTS_READ_AT = COUNTER_BYTES - 4
FLOAT_BYTES = 4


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
    dense_experts: bool = False


class Scratch:
    """Deals out the scratch memory to one operator."""

    def __init__(self, address: int) -> None:
        self._address = address
        self.used_bytes = COUNTER_BYTES

    def take(self, size: int) -> int:
        address = self._address + self.used_bytes
        self.used_bytes += size + -size % 256
        return address

    def counters(self, count: int) -> int:
        assert 4 * count <= EXPERTS_READ_AT
        return self._address
