"""Images in messages. They are marks in the text until the chat template needs a list of parts."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgespec.errors import ImageError

_PREFIX = secrets.token_hex(8)
_MARK = re.compile(f"({_PREFIX}[0-9a-f]{{16}})")


@dataclass(frozen=True, eq=False)
class ImagePart:
    """A part of a message's content."""

    #: What the template writes for it, and what replaces that.
    placeholder: str
    spelling: str
    #: Wherever `spelling` has this token, the prompt gets the next of the `keys`.
    token: int
    keys: Sequence[int]
    mark: str = field(default_factory=lambda: _PREFIX + secrets.token_hex(8))


class MarkedImages:
    """The images of some messages, on their way through the template and the tokenizer."""

    def __init__(self, messages: object) -> None:
        given = messages if isinstance(messages, list) else []
        contents = (message.get("content") for message in given if isinstance(message, Mapping))
        parts = (part for content in contents if isinstance(content, list) for part in content)
        self._by_mark = {part.mark: part for part in parts if isinstance(part, ImagePart)}
        self._in_order: list[ImagePart] = []

    def as_parts(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self._turn_as_parts(turn) for turn in turns] if self._by_mark else turns

    def spelled_out(self, rendered: str) -> str:
        if not self._in_order:
            return rendered
        first, *others = rendered.split(self._in_order[0].placeholder)
        if len(others) != len(self._in_order):
            raise ImageError(
                f"This model's chat template shows {len(others)} of the prompt's "
                f"{len(self._in_order)} images; put them into messages of the user."
            )
        pairs = zip(self._in_order, others, strict=True)
        return first + "".join(image.spelling + text for image, text in pairs)

    def with_keys(self, ids: list[int]) -> list[int]:
        if not self._in_order:
            return ids
        keys = [key for image in self._in_order for key in image.keys]
        places = [place for place, token in enumerate(ids) if token == self._in_order[0].token]
        if len(places) != len(keys):
            raise ImageError(
                f"The prompt has {len(places)} image tokens, and its images need {len(keys)}; "
                "export the model with its own tokenizer and chat template."
            )
        by_place = dict(zip(places, keys, strict=True))
        return [by_place.get(place, token) for place, token in enumerate(ids)]

    def _turn_as_parts(self, turn: dict[str, Any]) -> dict[str, Any]:
        pieces = _MARK.split(turn["content"] or "")
        if len(pieces) == 1:
            return turn
        self._in_order += (self._by_mark[mark] for mark in pieces[1::2])
        parts = [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]
        return turn | {"content": parts}
