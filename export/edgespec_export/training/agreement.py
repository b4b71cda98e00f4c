"""How often a head's best guess is the target's, on held-out answers."""

import collections
import itertools
from collections.abc import Sequence

import torch

from edgespec_export.training.batches import Example, Packer, grouped
from edgespec_export.training.head import Head

_BATCH_ROWS = 512


class Examiner:
    """The target chooses from its whole vocabulary, so a token that the head lacks is a miss."""

    def __init__(
        self, head: Head, packer: Packer, held_out: Sequence[Example], output_rows: torch.Tensor
    ) -> None:
        self._head, self._packer, self._output_rows = head, packer, output_rows
        self._groups = list(grouped(held_out, _BATCH_ROWS))
        self._best: dict[int, torch.Tensor] = {}

    def agreement(self, most_rows: int) -> tuple[dict[str, float], int]:
        """By the guess's name, given the true tokens before it. Also the rows compared."""
        head, rows = self._head.eval(), 0
        hits, tries = collections.Counter[str](), collections.Counter[str]()
        with torch.no_grad():
            for index, group in enumerate(itertools.islice(self._groups, most_rows // _BATCH_ROWS)):
                batch = self._packer.pack(group)
                if index not in self._best:
                    logits = head.final_state(batch.teacher) @ self._output_rows.T
                    self._best[index] = logits.argmax(-1)
                rows += len(batch.offsets)
                for guess in head(batch):
                    ids = head.frozen.vocabulary[head.logits(guess.states).argmax(-1)]
                    right = (ids == self._best[index])[batch.offsets >= guess.depth]
                    hits[guess.name] += int(right.sum())
                    tries[guess.name] += len(right)
        head.train()
        return {name: hits[name] / count for name, count in tries.items() if count}, rows
