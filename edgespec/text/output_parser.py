"""Sorts a turn's text, as it arrives, into reasoning, content and tool calls."""

import re
from collections.abc import Collection, Sequence

from edgespec.text.formats.base import BLANK, Admits, UnmarkedFormat
from edgespec.text.layout import Layout
from edgespec.text.tools import ToolCall


class OutputParser:
    """Its parts come in this order: opening, label, reasoning, start, content, calls."""

    def __init__(
        self,
        layout: Layout | None = None,
        stop: Sequence[str] = (),
        *,
        split: bool = False,
        silent: Collection[str] = (),
        admits: Admits | None = None,
    ) -> None:
        """Unless it is `split` off, reasoning stays in the content, less its `silent` markers."""
        self.reasoning = self.content = ""
        #: Whether a stop string came.
        self.stopped = False
        self._layout = layout = layout or Layout()
        self._stop, self._split, self._silent, self._admits = stop, split, silent, admits
        self._form = layout.form if layout.tools else None
        self._call_markers = self._form.markers if self._form else ()
        self._tags = layout.style.answer_tags if split and layout.schema is None else None
        self._closing_tag: tuple[str, ...] = ()
        self._strays = () if layout.thinking == "off" else layout.style.strays
        first = "start" if self._form or self._tags else "content"
        self._part = {"off": first, "possible": "opening", "begun": "reasoning"}[layout.thinking]
        self._held = ""  # perhaps the start of a marker or a stop string; or the calls
        #: Blank space next to a marker belongs to no part.
        self._after_marker = layout.thinking == "begun"
        self._calls: list[ToolCall] = []

    @property
    def markers(self) -> list[str]:
        """Special tokens with these spellings must show in the text."""
        style = self._layout.style
        thinking = [] if self._layout.thinking == "off" else [style.start, style.end]
        calling = [*self._call_markers, *self._form.markup] if self._form else []
        return [*thinking, *(self._tags or ()), *calling]

    @property
    def is_undecided(self) -> bool:
        """Whether the latest text may yet turn out to be a marker before the answer."""
        return self._part in ("opening", "start") and bool(self._held)

    @property
    def is_before_answer(self) -> bool:
        """Whether all text so far was reasoning, or the markers and blanks around it."""
        is_between = self._part == "start" and self._after_marker
        return self._part in ("label", "reasoning") or is_between

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Once it is finished."""
        return self._calls

    def add(self, text: str, *, is_last: bool = False) -> None:
        if self.stopped:
            return
        self._held += text
        if self._part == "opening":
            self._open(is_last)
        if self._part == "label":
            self._skip_label(is_last)
        if self._part == "reasoning":
            self._reason(is_last)
        if self._part == "start":
            self._start(is_last)
        if self._part == "content":
            self._answer(is_last)

    def would_stop(self, text: str) -> bool:
        """Whether `text`, which is not certain to stay as it is, completes a stop string."""
        whole = self._held + text
        return self._part == "content" and any(stop in whole for stop in self._stop)

    def stops_at_token(self, spelling: str) -> bool:
        """For a special token, which the text leaves out."""
        return self._part != "calls" and any(spelling in stop for stop in self._stop)

    def finish(self) -> None:
        self.add("", is_last=True)
        if self._part == "calls" and self._form and self._admits:
            self._calls = self._form.read(self._held, self._layout.tools, self._admits)
            if not self._call_markers and self._layout.schema is not None and not self._is_valid():
                # The schema let an answer through that only looks like a call.
                self._calls, self.content = [], self.content + self._held
        self._held, self._part = "", "finished"

    def _is_valid(self) -> bool:
        if self._layout.must_call or not self._admits:
            return True
        tools = {tool.name: tool for tool in self._layout.tools}
        return any(
            self._admits(tools[call.name], tools[call.name].schema, call.arguments)
            for call in self._calls
        )

    def _open(self, is_last: bool) -> None:
        marker, text = self._layout.style.start, self._held.lstrip(BLANK)
        if text.startswith(marker):
            self._pass(marker, then="label")
        elif is_last or not marker.startswith(text):
            self._part = "start"

    def _skip_label(self, is_last: bool) -> None:
        style = self._layout.style
        if self._held.startswith(style.label) or (is_last and style.label.startswith(self._held)):
            label = self._take(len(style.label))
            self._set_aside("" if style.start in self._silent else label)
        elif style.label.startswith(self._held):
            return
        self._part = "reasoning"

    def _reason(self, is_last: bool) -> None:
        end = self._layout.style.end
        self._skip_blanks()
        markers = [end, *self._call_markers]
        marker, limit = _first(self._held, markers, is_last)
        thought = self._take(len(self._held[:limit].rstrip(BLANK)))
        if self._split:
            self.reasoning += thought
        else:
            self.content += thought
        if marker == end and any(end in stop for stop in self._stop):
            self.stopped, self._part = True, "finished"
        elif marker:
            self._pass(marker, then="start" if marker == end else "calls")
        elif is_last:
            self._set_aside(self._take(limit))

    def _start(self, is_last: bool) -> None:
        self._skip_blanks()
        text, form, tools = self._held.lstrip(BLANK), self._form, self._layout.tools
        openers = [*self._call_markers, *(self._tags or ())[:1]]
        if self._tags and text.startswith(self._tags[0]):
            self._pass(self._tags[0], then="start")
            self._closing_tag = self._tags[1:]
            self._tags = None
            self._start(is_last)
        elif marker := next(filter(text.startswith, self._call_markers), None):
            self._pass(marker, then="calls")
        elif isinstance(form, UnmarkedFormat) and any(
            re.match(form.head(t.name), text) for t in tools
        ):
            self._part = "calls"
        elif is_last or not (
            (not text and self._after_marker)
            or any(opener.startswith(text) for opener in openers)
            or (isinstance(form, UnmarkedFormat) and form.may_become_call(text, tools))
        ):
            self._part = "content"

    def _answer(self, is_last: bool) -> None:
        self._skip_blanks()
        # In JSON, a marker can only be a part of some string.
        markers = [*self._call_markers, *self._closing_tag] if self._layout.schema is None else []
        strays = self._strays if self._layout.schema is None else ()
        marker, limit = _first(self._held, [*markers, *strays], is_last)
        stop, stop_limit = _first(self._held, self._stop, is_last)
        if stop and stop_limit < limit:
            self.content += self._held[:stop_limit]
            self.stopped, self._part = True, "finished"
        elif marker and marker in strays:
            self._held = self._held[:limit] + self._held[limit + len(marker) :]
            self._answer(is_last)
        elif marker:
            self.content += self._take(len(self._held[:limit].rstrip(BLANK)))
            self._pass(marker, then="content" if marker in self._closing_tag else "calls")
            if self._part == "content":
                self._closing_tag = ()
                self._answer(is_last)
        else:
            certain = self._held[: min(limit, stop_limit)]
            self.content += self._take(
                len(certain.rstrip(BLANK) if markers and not is_last else certain)
            )

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _pass(self, marker: str, then: str) -> None:
        """Drops the blanks and the marker with which the held text begins."""
        blanks, _, self._held = self._held.partition(marker)
        if then != "calls":
            self._set_aside(blanks + ("" if marker in self._silent else marker))
        self._part, self._after_marker = then, True

    def _skip_blanks(self) -> None:
        if self._after_marker:
            self._set_aside(self._take(len(self._held) - len(self._held.lstrip(BLANK))))
            self._after_marker = not self._held

    def _set_aside(self, text: str) -> None:
        if not self._split:
            self.content += text


def _first(text: str, strings: Sequence[str], is_last: bool) -> tuple[str | None, int]:
    """The first of `strings` in `text`, and where; or else None, and where one may be beginning."""
    if found := [string for string in strings if string in text]:
        first = min(found, key=text.index)
        return first, text.index(first)
    longest = 0 if is_last else min(len(text), max(map(len, strings), default=0))
    for length in range(longest, 0, -1):
        if any(string.startswith(text[-length:]) for string in strings):
            return None, len(text) - length
    return None, len(text)
