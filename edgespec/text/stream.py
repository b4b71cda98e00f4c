"""Turns tokens into text as they arrive. The pieces add up to the whole decoded at once."""

import itertools
from collections.abc import Sequence

from edgespec.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        continuing: Sequence[int] = (),
        shown: Sequence[str] = (),
    ) -> None:
        """If the text is `continuing` other tokens, SentencePiece keeps its first space.

        Special tokens are left out, except those whose spelling is in `shown`.
        """
        self._tokenizer = tokenizer
        self._stop, self._shown = stop, shown
        # A token's text depends on those before it, so each is decoded behind some settled ones.
        whole = (t for t in continuing if not tokenizer.is_byte(t) and self._is_whole_text(t))
        self._context = list(itertools.islice(whole, 1))
        self._context_length = len(tokenizer.decode(self._context))
        self._unsettled: list[int] = []
        self._unsettled_text = ""
        self._held = ""  # settled, but perhaps the start of a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is certain now. After a stop string, `stopped` is true."""
        if self._tokenizer.is_silent(token):
            spelling = self._tokenizer.spelling(token)
            self.stopped = spelling is not None and any(spelling in stop for stop in self._stop)
            if self.stopped or spelling not in self._shown:
                return ""
            self._unsettled = []
            return f"{self.finish()}{spelling}"
        self._unsettled.append(token)
        decoded = self._tokenizer.decode(self._context + self._unsettled)
        self._unsettled_text = decoded[self._context_length :]

        text = self._held + self._unsettled_text.rstrip(_INCOMPLETE)
        if found := [index for index in map(text.find, self._stop) if index >= 0]:
            self.stopped = True
            self._held = self._unsettled_text = ""
            return text[: min(found)]

        # One bad byte turns a whole run of fallback bytes into replacement characters.
        if decoded.endswith(_INCOMPLETE) or self._tokenizer.is_byte(token):
            return ""
        self._settle()
        certain = len(text) - overlap(text, self._stop)
        self._held = text[certain:]
        return text[:certain]

    def ignore_stop_strings(self) -> None:
        self._stop = ()

    def finish(self) -> str:
        """What was held back."""
        rest = self._held + self._unsettled_text
        self._held = self._unsettled_text = ""
        return rest

    def _is_whole_text(self, token: int) -> bool:
        text = self._tokenizer.decode([token])
        return bool(text) and _INCOMPLETE not in text

    def _settle(self) -> None:
        self._context, self._unsettled, self._unsettled_text = self._unsettled, [], ""
        self._context_length = len(self._tokenizer.decode(self._context))


def overlap(text: str, strings: Sequence[str]) -> int:
    """The length of the longest end of `text` with which one of `strings` starts."""
    longest = min(len(text), max(map(len, strings), default=0))
    for length in range(longest, 0, -1):
        if any(string.startswith(text[-length:]) for string in strings):
            return length
    return 0
