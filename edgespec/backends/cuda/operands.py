"""What an operator's launches are made from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.tuning import StepTuning, Tuning
from edgespec.backends.record import Record
from edgespec.bundle.ops.fields import fields_of

#: The scratch memory starts with counters, which are zero between launches.
COUNTER_BYTES = 64 << 10
#: Their last word is instead a running total of the experts that were read.
EXPERTS_READ_AT = COUNTER_BYTES - 4


class Operands(SimpleNamespace):
    """Device addresses, by the operator's fields. Zero stands for what it does not have."""

    def __init__(self, op: Record, addresses: Mapping[str, int]) -> None:
        fields = [field.name for field in fields_of(op.kind) if not field.is_number]
        names = ["step", "scratch", "cache", "output", "predictions", "states", *fields]
        super().__init__(**{name: addresses.get(name, 0) for name in names})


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
    #: Of the buffer of hidden states.
    state_width: int
    #: Whether the step ends with the last operator that writes a cache.
    only_fills_caches: bool = False

    @staticmethod
    def of(
        gpu: Gpu, capacity: int, cache_bits: int, dense_experts: bool = False, state_width: int = 0
    ) -> "Callable[[Tuning, int], StepShape]":
        """A model's shape for each tuning and each of its graphs' rows."""

        def shape(tuning: Tuning, rows: int) -> StepShape:
            choices = tuning.steps[rows], tuning.split_multiprocessors
            return StepShape(gpu, rows, capacity, cache_bits, *choices, dense_experts, state_width)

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
