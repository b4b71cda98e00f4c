"""Whole sentences from the pieces of an answer, each as soon as its end is certain."""

import re

# A full stop may belong to a number or a name, so it waits for the next word. The others need not.
_END = re.compile(
    r"""(?P<stop>[.!?\u2026\u061f\u0964])["'\u201d\u2019\u00bb)\]*]{0,4}(?=[ \t]{1,8}(?P<next>\S))
    | [\u3002\uff01\uff1f][\u300d\u300f\u201d\uff09]{0,4}(?=[^\u300d\u300f\u201d\uff09\uff01\uff1f])
    | \n""",
    re.VERBOSE,
)
_NO_END = re.compile(
    r"""(?: (?<![\w.'\u2019\u00b0]) (?: Mr|Mrs|Ms|Dr|Prof|St|Mt|vs|e\.g|i\.e|[A-HJ-Z](?:\.[A-Z])* )
    | ^[\s*#]*\d{1,3} )\Z""",
    re.VERBOSE,
)
_NO_END_BEFORE_A_NUMBER = re.compile(r"\b(?:No|Fig|approx|ca)\Z")
# Longer than any match of these, so that a long sentence is not searched again and again.
_REACH = 16


class Sentences:
    def __init__(self) -> None:
        self._text = ""

    def add(self, piece: str) -> list[str]:
        searched, start, found = max(0, len(self._text) - _REACH), 0, []
        text = self._text + piece
        for end in _END.finditer(text, searched):
            if _is_end(end, start):
                found.append(text[start : end.end()])
                start = end.end()
        self._text = text[start:]
        return _spoken(found)

    def finish(self) -> list[str]:
        rest, self._text = self._text, ""
        return _spoken([rest])


def _is_end(end: re.Match[str], start: int) -> bool:
    if not end["stop"]:
        return True
    if end["next"].islower():
        return False
    if end["stop"] != ".":
        return True
    # The letter stands for what is cut off, so that it does not look like a sentence's start.
    cut = max(start, end.start() - _REACH)
    before = "x" * (cut > start) + end.string[cut : end.start()]
    return not (
        _NO_END.search(before) or (end["next"].isdigit() and _NO_END_BEFORE_A_NUMBER.search(before))
    )


def _spoken(texts: list[str]) -> list[str]:
    return [text.strip() for text in texts if any(map(str.isalnum, text))]
