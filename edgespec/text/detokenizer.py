"""Turns tokens into text as they arrive. The pieces add up to the whole decoded at once."""

import itertools
from collections.abc import Sequence

from edgespec.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A longer run of unsettled tokens is decoded again only when it has grown by a share of itself.
_SHORT_RUN, _GROWTH = 64, 1.25


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        continuing: Sequence[int] = (),
        shown: Sequence[str] = (),
    ) -> None:
        """If the text is `continuing` other tokens, SentencePiece keeps its first space.

        Special tokens are left out, except those whose spelling is in `shown`.
        """
        self._tokenizer = tokenizer
        self._shown = shown
        # A token's text depends on those before it, so each is decoded behind some settled ones.
        whole = (t for t in continuing if not tokenizer.is_byte(t) and self._is_whole_text(t))
        self._context = list(itertools.islice(whole, 1))
        self._context_length = len(tokenizer.decode(self._context))
        self._unsettled: list[int] = []
        self._unsettled_text = ""
        self._decoded_count = 0

    @property
    def unsettled(self) -> str:
        """The whole characters that are held back."""
        return self._unsettled_text.rstrip(_INCOMPLETE)

    def add(self, token: int) -> str:
        """The text that is certain now."""
        if self._tokenizer.is_silent(token):
            if (spelling := self._tokenizer.spelling(token)) not in self._shown:
                return ""
            return f"{self.finish()}{spelling}"
        self._unsettled.append(token)
        # One bad byte turns a whole run of fallback bytes into replacement characters.
        is_byte = self._tokenizer.is_byte(token)
        is_long = _SHORT_RUN < len(self._unsettled) < self._decoded_count * _GROWTH
        if is_long and (is_byte or self._tokenizer.decode([token]).endswith(_INCOMPLETE)):
            return ""
        text = self._decode()
        if is_byte or text.endswith(_INCOMPLETE):
            return ""
        self._settle()
        return text

    def finish(self) -> str:
        """What was held back."""
        rest = self._decode() if self._unsettled else ""
        self._unsettled, self._unsettled_text = [], ""
        return rest

    def _decode(self) -> str:
        decoded = self._tokenizer.decode(self._context + self._unsettled)
        self._unsettled_text = decoded[self._context_length :]
        self._decoded_count = len(self._unsettled)
        return self._unsettled_text

    def _is_whole_text(self, token: int) -> bool:
        text = self._tokenizer.decode([token])
        return bool(text) and _INCOMPLETE not in text

    def _settle(self) -> None:
        self._context, self._unsettled, self._unsettled_text = self._unsettled, [], ""
        self._context_length = len(self._tokenizer.decode(self._context))
