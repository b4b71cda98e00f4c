"""What racer-adaptive knows before its first request. docs/bundle-format.md has the layout."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.native.binding import CHANCE_WEIGHTS, PRIOR_WORDS

#: An entry lies fewer than this many places after its home.
MOST_PROBES = 32

_HEADER = b"edgespec-prior-1".ljust(64, b"\0")
_ENTRIES_AT = len(_HEADER) + 4 * math.prod(CHANCE_WEIGHTS)


@dataclass(frozen=True)
class Prior:
    #: The chance model's.
    weights: NDArray[np.float32]
    entries: NDArray[np.uint32] = field(
        default_factory=lambda: np.empty((0, PRIOR_WORDS), np.uint32)
    )

    @staticmethod
    def read(path: Path) -> "Prior":
        """Raises ValueError for what is not a prior."""
        # Mapped, it would kill the process when someone copies a new bundle over the old one.
        data = np.fromfile(path, np.uint8)
        if bytes(data[: len(_HEADER)]) != _HEADER:
            raise ValueError("it is not a prior that this release knows")
        weights = data[len(_HEADER) : _ENTRIES_AT].view(np.float32).reshape(CHANCE_WEIGHTS)
        entries = data[_ENTRIES_AT:].view(np.uint32).reshape(-1, PRIOR_WORDS)
        if len(entries) <= MOST_PROBES or not (np.abs(weights) < 1e3).all():
            raise ValueError("a number is out of range")
        return Prior(weights, entries)

    def write(self, path: Path) -> None:
        path.write_bytes(_HEADER + self.weights.tobytes() + self.entries.tobytes())
