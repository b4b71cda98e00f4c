"""The texts that export runs the model on, as token ids."""

import importlib.resources
import itertools
from typing import Any

from edgespec.tree import TOP_K
from edgespec_export.blueprint import Blueprint

_CHUNK_TOKENS = 512
_MOST_USER_CHUNKS = 32
_MOST_OWN_CHUNKS = 16
# Of the widest matrix. Only toy models are this narrow.
_TOKENS_PER_INPUT = 8
_SMOOTHING_TOKENS = 2048
# Far more than a chunk needs in any language, and far less than a large file has.
_CHUNK_CHARACTERS = 16 * _CHUNK_TOKENS


class SampleTexts:
    """`own` is a user's calibration text. Where it is short, ours makes up the rest."""

    def __init__(self, tokenizer: Any, vocab_size: int, model: Blueprint, own: str | None) -> None:
        self._tokenizer, self._vocab_size, self._own = tokenizer, vocab_size, own
        self._max_context = model.max_context
        multiplied = (m for m in model.matrices.values() if m.role != "mapped table")
        self._enough = _TOKENS_PER_INPUT * max(m.inputs for m in multiplied)

    def comparison(self, most: int) -> list[int]:
        return self._encode(shipped_text("comparison"), most)[: min(most, self._max_context)]

    def for_smoothing(self) -> list[int]:
        """A mean square per channel settles quickly."""
        most = min(_SMOOTHING_TOKENS, self._max_context)
        own = self._encode(spread_text(self._own, 8, most // 2), 0) if self._own else []
        return (own + self._encode(shipped_text("calibration"), most))[:most]

    def chunks(self) -> list[list[int]]:
        """Each starts as a text does, since attention treats the first token as a sink."""
        own = spread_text(self._own or "", _MOST_USER_CHUNKS, _CHUNK_CHARACTERS)
        chunks = self._cut(self._encode(own, 0)) if own else []
        if len(chunks) > _MOST_USER_CHUNKS:
            return [chunks[i * len(chunks) // _MOST_USER_CHUNKS] for i in range(_MOST_USER_CHUNKS)]
        text = "\n".join(map(shipped_text, ["calibration", "calibration-more"]))
        ours = self._cut(self._encode(text, _CHUNK_TOKENS))
        count = min(_MOST_OWN_CHUNKS, -(-self._enough // len(ours[0])))
        return chunks + ours[: max(0, count - len(chunks))]

    def _cut(self, tokens: list[int]) -> list[list[int]]:
        start = [token for token in tokens[:1] if token == self._tokenizer.bos_token_id]
        step = max(1, min(_CHUNK_TOKENS, self._max_context) - len(start))
        firsts = range(len(start), len(tokens) - 1, step)
        return [start + tokens[first : first + step] for first in firsts]

    def _encode(self, text: str, made_up: int) -> list[int]:
        tokens = [token for token in self._tokenizer.encode(text) if token < self._vocab_size]
        # A toy tokenizer may know none of these words.
        if made_up and len(set(tokens)) < TOP_K:
            return list(itertools.islice(itertools.cycle(range(self._vocab_size)), made_up))
        return tokens


def shipped_text(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(f"texts/{name}.txt").read_text("utf-8")


def spread_text(text: str, pieces: int, characters: int) -> str:
    """Evenly spaced pieces, so that a long file's start does not stand for all of it."""
    if len(text) <= pieces * characters:
        return text
    starts = (index * len(text) // pieces for index in range(pieces))
    return "\n\n".join(text[start : start + characters] for start in starts)
