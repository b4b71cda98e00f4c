"""Sorts an answer's text, as it arrives, into reasoning, content and tool calls."""

from typing import Literal

from edgespec.text.stream import overlap
from edgespec.text.tools import CallFormat, ToolCall

THINK_START, THINK_END = "<think>", "</think>"

#: Whether reasoning is set apart: not at all, if the answer opens it, or from the first token on.
Thinking = Literal["ignored", "possible", "begun"]


class Reply:
    def __init__(self, thinking: Thinking = "ignored", calls: CallFormat | None = None) -> None:
        self.reasoning = self.content = ""
        self._format = calls
        self._part = {"ignored": "content", "possible": "opening", "begun": "reasoning"}[thinking]
        self._held = ""  # perhaps the start of a marker; or the calls
        #: Blank space next to a marker belongs to no part.
        self._after_marker = thinking == "begun"

    @property
    def markers(self) -> list[str]:
        """Special tokens with these spellings must show in the text."""
        thinking = [THINK_START, THINK_END] if self._part != "content" else []
        return thinking + (self._format.markers if self._format else [])

    @property
    def is_calling(self) -> bool:
        return self._part == "calls"

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._format.read(self._held) if self._format and self.is_calling else []

    def add(self, text: str) -> None:
        self._held += text
        if self._part == "opening":
            start = self._held.lstrip()
            if start.startswith(THINK_START):
                self._enter("reasoning", start.removeprefix(THINK_START))
            elif not THINK_START.startswith(start):
                self._part = "content"
        if self._part == "reasoning":
            self.reasoning += self._take_until([THINK_END], then="content")
        if self._part == "content":
            self.content += self._take_content()

    def finish(self) -> None:
        if self._part == "reasoning":
            self.reasoning += self._held.rstrip()
        elif self._part != "calls":
            self.content += self._held
        if self._part != "calls":
            self._held = ""

    def _take_content(self) -> str:
        markers = self._format.markers if self._format else []
        if self._format and not markers and not self.content:
            # This format has no marker, and an answer that starts with a brace is a call.
            if self._held.lstrip().startswith("{"):
                self._part = "calls"
            if self._part == "calls" or not self._held.strip():
                return ""
        return self._take_until(markers, then="calls")

    def _take_until(self, markers: list[str], then: str) -> str:
        if self._after_marker:
            self._held = self._held.lstrip()
            self._after_marker = not self._held
        text = self._held
        if found := [marker for marker in markers if marker in text]:
            before, _, after = text.partition(min(found, key=text.index))
            self._enter(then, after)
            return before.rstrip()
        certain = text[: len(text) - overlap(text, markers)].rstrip() if markers else text
        self._held = text[len(certain) :]
        return certain

    def _enter(self, part: str, text: str) -> None:
        self._part, self._held, self._after_marker = part, text, True
