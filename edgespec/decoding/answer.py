"""An answer as it grows, and when it ends."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from edgespec.decoding.options import AnswerOptions
from edgespec.text.stream import TextStream
from edgespec.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Result:
    """A finished answer. docs/commands.md defines the fields, under `run --json`."""

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    steps: int
    mean_accepted: float
    ttft_s: float | None
    decode_tokens_per_s: float | None
    backend: str
    drafter: str
    seed: int | None
    expert_share: float | None = None


@dataclass(frozen=True)
class Chunk:
    """What one step added. The last chunk of an answer carries its result."""

    text: str
    token_ids: list[int]
    result: Result | None = None


class Answer:
    def __init__(
        self,
        prompt: Sequence[int],
        options: AnswerOptions,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        context: int,
        raw: bool,
    ) -> None:
        self.history = list(prompt)
        self.prompt_tokens = len(prompt)
        self.sampling = options.sampling
        self.cactus_delta = options.cactus_delta
        self.finish_reason: str | None = None
        #: Tokens chosen so far, an end-of-text token included.
        self.chosen = 0
        #: The distinct ids of the history, if there is a repetition penalty.
        self.penalised = np.unique(np.array(prompt if self._penalises else [], np.int32))
        self._limit = min(context, len(prompt) + (options.max_tokens or context))
        self._end_ids = end_ids
        self._stream = TextStream(tokenizer, options.stop, continuing=prompt if raw else ())
        self._pieces: list[str] = []
        self._sent_pieces, self._sent_tokens = 0, len(prompt)

    @property
    def room(self) -> int:
        return self._limit - len(self.history)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def _penalises(self) -> bool:
        return self.sampling.repetition_penalty != 1

    def add(self, token: int) -> None:
        self.chosen += 1
        if token in self._end_ids:
            self.finish("stop")
            return
        self.history.append(token)
        if self._penalises and token not in self.penalised:
            self.penalised = np.append(self.penalised, np.int32(token))
        self._pieces.append(self._stream.add(token))
        if self._stream.stopped:
            self.finish("stop")
        elif self.room == 0:
            self.finish("length")

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self._pieces.append(self._stream.finish())

    def take_chunk(self, result: Result | None = None) -> Chunk:
        """All that was added since the last call."""
        text = "".join(self._pieces[self._sent_pieces :])
        tokens = self.history[self._sent_tokens :]
        self._sent_pieces, self._sent_tokens = len(self._pieces), len(self.history)
        return Chunk(text, tokens, result)
