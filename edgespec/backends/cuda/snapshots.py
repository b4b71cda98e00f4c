"""Moving a model's recurrent state to the host and back."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.memory import ModelMemory
from edgespec.backends.cuda.recurrent_launches import Side, replay_launch
from edgespec.backends.plan import Plan


class Snapshots:
    """One is the layers' states, back to back. Copies are enqueued, and end with the next wait."""

    def __init__(self, device: Device, plan: Plan, memory: ModelMemory) -> None:
        self._device = device
        pairs = zip(plan.operators, memory.cache_addresses, strict=True)
        layers = [(op, address) for op, address in pairs if op.kind.is_recurrent]
        self._sides = [(Side.of(op), address) for op, address in layers]
        self._replays = [replay_launch(op, memory.step, address) for op, address in layers]
        self.nbytes = sum(side.state_bytes for side, _ in self._sides)

    def check(self, host: NDArray[np.uint8]) -> None:
        if host.dtype != np.uint8 or host.shape != (self.nbytes,) or not host.flags.c_contiguous:
            raise ValueError("expected a contiguous array of a snapshot's size")

    def save(self, kept_side: int, to: NDArray[np.uint8]) -> None:
        """The device's Step must describe the kept path. The kept side stays as it is."""
        for launch in self._replays:
            self._device.launch(launch)
        for address, part in self._parts(1 - kept_side, to):
            self._device.download(part, address)

    def restore(self, kept_side: int, saved: NDArray[np.uint8]) -> None:
        for address, part in self._parts(kept_side, saved):
            self._device.upload(address, part)

    def _parts(
        self, which: int, host: NDArray[np.uint8]
    ) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        start = 0
        for side, address in self._sides:
            yield address + which * side.nbytes, host[start : start + side.state_bytes]
            start += side.state_bytes
