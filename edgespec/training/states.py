"""The target's hidden states of the texts: a file per tap, a row per token, which only grows."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend
from edgespec.decoding.transcribing import hidden_states
from edgespec.training.texts import Text
from edgespec.tree import common_length


class States:
    """In bfloat16, since a residual stream can exceed float16's range."""

    def __init__(self, folder: Path, hidden_size: int) -> None:
        self._folder, self._hidden_size = folder, hidden_size
        self.row_bytes = 2 * hidden_size

    def rows(self, tap: int) -> int:
        path = self._path(tap)
        return path.stat().st_size // self.row_bytes if path.exists() else 0

    def covered(self, texts: Sequence[Text], taps: Sequence[int]) -> int:
        """How many of the first texts have all their rows, at all of these taps."""
        rows = min(map(self.rows, taps))
        return sum(end <= rows for end in starts_of(texts)[1:])

    def trim(self, texts: Sequence[Text]) -> None:
        """Drops the rows of texts that were lost, before others take their places."""
        size = starts_of(texts)[-1] * self.row_bytes
        for path in self._folder.glob("tap-*.bf16"):
            if path.stat().st_size > size:
                with path.open("r+b") as file:
                    file.truncate(size)

    def extend(self, backend: Backend, taps: Sequence[int], texts: Sequence[Text]) -> Iterator[int]:
        """`backend` has these taps. Yields the number of texts covered, after each."""
        starts, before = starts_of(texts), list[int]()
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(self._path(tap).open("ab")) for tap in taps]
            shared = np.empty((0, len(taps), self._hidden_size), np.int16)
            for index in range(self.covered(texts, taps), len(texts)):
                tokens = texts[index].tokens
                # Most prompts begin alike, with the template's system message.
                known = min(common_length(before, tokens), len(tokens) - 1)
                new = _bfloat16(hidden_states(backend, tokens, known))
                shared = np.concatenate([shared[:known], new.reshape(len(new), len(taps), -1)])
                for column, file in enumerate(files):
                    held = file.tell() - starts[index] * self.row_bytes
                    file.write(shared[:, column].tobytes()[held:])
                before = tokens
                yield index + 1

    def read(self, tap: int) -> NDArray[np.int16]:
        return np.memmap(self._path(tap), np.int16, "r", shape=(self.rows(tap), self._hidden_size))

    def _path(self, tap: int) -> Path:
        return self._folder / f"tap-{tap}.bf16"


def starts_of(texts: Sequence[Text]) -> list[int]:
    """Each text's first row, and then the end of the last."""
    return list(itertools.accumulate((len(text.tokens) for text in texts), initial=0))


def _bfloat16(values: NDArray[np.float32]) -> NDArray[np.int16]:
    return ((values.view(np.int32) + 0x8000) >> 16).astype(np.int16)
