"""Texts and their hidden states, packed into batches without padding."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

# Texts are short, and prompts in use are not. So some get a gap in their positions.
_CHANCE_OF_GAP, _LONGEST_GAP = 0.4, 4096


@dataclass(frozen=True)
class Example:
    tokens: Sequence[int]
    prompt_tokens: int
    #: Where its first token is in the states.
    start: int

    @property
    def answer_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens


@dataclass(frozen=True)
class Data:
    #: One that is listed twice is seen twice in an epoch.
    training: Sequence[Example]
    held_out: Sequence[Example]
    #: By tap, the bits of bfloat16 [tokens, hidden]. The last tap is the teacher's.
    states: Mapping[int, NDArray[np.int16]]


@dataclass(frozen=True)
class Batch:
    """A row is a token. All prompts' rows come first, then all answers'."""

    tokens: torch.Tensor
    positions: torch.Tensor
    states: dict[int, torch.Tensor]
    #: The target's last stream at each answer row, which predicts the token after it.
    teacher: torch.Tensor
    #: Of each answer row, how many come before it in its answer.
    offsets: torch.Tensor
    prompt_rows: list[int]
    answer_rows: list[int]

    def parted(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        prompts, answers = rows.split([sum(self.prompt_rows), sum(self.answer_rows)])
        return prompts, answers


@dataclass(frozen=True)
class Packer:
    states: Mapping[int, NDArray[np.int16]]
    taps: Sequence[int]
    #: 1 pairs each token with the states of the position before it.
    shift: int
    device: torch.device

    def pack(self, examples: Sequence[Example], chance: random.Random | None = None) -> Batch:
        prompts = [(e, np.arange(self.shift, e.prompt_tokens)) for e in examples]
        answers = [(e, np.arange(e.prompt_tokens, len(e.tokens))) for e in examples]
        spans = prompts + answers
        places = np.concatenate([e.start + rows for e, rows in spans])
        positions = [rows - self.shift for _, rows in spans]
        for index, example in enumerate(examples):
            if chance and chance.random() < _CHANCE_OF_GAP:
                gap = chance.randrange(_LONGEST_GAP)
                positions[index][: chance.randrange(example.prompt_tokens)] -= gap
        answer_rows = [len(rows) for _, rows in answers]
        return Batch(
            tokens=self._joined(np.asarray(e.tokens)[rows] for e, rows in spans),
            positions=self._joined(positions),
            states={tap: self._read(tap, places - self.shift) for tap in self.taps},
            teacher=self._read(max(self.states), places[-sum(answer_rows) :]),
            offsets=self._joined(map(np.arange, answer_rows)),
            prompt_rows=[len(rows) for _, rows in prompts],
            answer_rows=answer_rows,
        )

    def _joined(self, parts: Iterable[NDArray[np.int64]]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(list(parts))).to(self.device)

    def _read(self, tap: int, places: NDArray[np.int64]) -> torch.Tensor:
        bits = torch.from_numpy(self.states[tap][places])
        return bits.to(self.device).view(torch.bfloat16).float()


def grouped(examples: Iterable[Example], rows: int) -> Iterator[list[Example]]:
    """Each group but the last has at least so many answer rows."""
    group: list[Example] = []
    held = 0
    for example in examples:
        group.append(example)
        held += example.answer_tokens
        if held >= rows:
            yield group
            group, held = [], 0
    if group:
        yield group


def shuffled_epochs(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    chance = random.Random(seed)
    for _ in itertools.count():
        yield from chance.sample(examples, len(examples))
