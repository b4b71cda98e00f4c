"""Reads arguments that differ from JSON only in their strings, keys, words and brackets."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from edgespec.text.formats.base import as_json
from edgespec.text.tools import ToolCall

_PUNCTUATION = r"""\x00-\x1f:=,(){}\[\]<'"\\"""
#: A regular expression for a key that needs no quotes.
BARE_KEY = rf"[^ {_PUNCTUATION}][^{_PUNCTUATION}]*"
_KEY = re.compile(rf"({BARE_KEY})[:=]")
_PIECE = re.compile(r"[\w.+-]+|[(){}\[\]]|[,:=] ?")
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}"}
_AS_JSON |= {",": ", ", ":": ": ", "=": ": "}


@dataclass(frozen=True)
class LiteralReader:
    #: Up to the arguments' opening bracket. Its group is the function's name.
    head: re.Pattern[str]
    string: re.Pattern[str]
    #: From a match of `string`.
    string_as_json: Callable[[re.Match[str]], str]

    def calls(self, text: str) -> list[ToolCall]:
        """The whole ones, in text that followed the grammar."""
        calls, end = [], 0
        while (head := self.head.match(text, end)) and (found := self._object(text, head.end())):
            arguments, end = found
            calls.append(ToolCall(head[1], arguments))
        return calls

    def _object(self, text: str, at: int) -> tuple[str, int] | None:
        pieces: list[str] = []
        brackets: list[str] = []
        while brackets or not pieces:
            is_key = brackets[-1:] == ["{"] and pieces[-1] in ("{", ", ")
            if found := self.string.match(text, at):
                piece = self.string_as_json(found)
            elif is_key and (found := _KEY.match(text, at)):
                piece = f"{as_json(found[1])}: "
            elif found := _PIECE.match(text, at):
                piece = _AS_JSON.get(found[0], found[0])
            else:
                return None
            if piece in ("{", "["):
                brackets.append(piece)
            elif piece in ("}", "]"):
                brackets.pop()
            pieces.append(piece)
            at = found.end()
        return "".join(pieces), at


def python_string(text: str, quote: str) -> str:
    """With only those escapes that JSON has too, and the quote's."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    if quote == "'":
        escaped = escaped.replace('\\"', '"').replace("'", "\\'")
    return f"{quote}{escaped}{quote}"
