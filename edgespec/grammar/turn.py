"""The grammar of a whole turn: reasoning, then text, an answer under a schema, or calls.

It must sort a turn exactly as `OutputParser` does, or a call could escape its schema.
"""

from collections.abc import Sequence

from edgespec.grammar.rules import LarkRules
from edgespec.text.formats.base import ANYTHING, UnmarkedFormat, as_json, one_of, without
from edgespec.text.layout import Layout

_GAP = r"/[ \t\r\n]*/"
# Where nothing but JSON or a call can follow, a model could write blanks without end.
_SHORT_GAP = r"/[ \t\r\n]{1,4}/"


class TurnGrammar:
    def __init__(self, layout: Layout, rules: LarkRules) -> None:
        self._layout, self._rules, self._form = layout, rules, layout.form
        self._markers = layout.form.markers if layout.form and layout.tools else ()
        self._is_free = layout.schema is None and not layout.must_call
        #: From behind the first marker.
        self._calls = ""
        if layout.form and layout.tools and (self._markers or not self._is_free):
            calls = layout.form.grammar(rules, layout.tools, layout.parallel)
            self._calls = rules.define("calls", calls)

    def start(self) -> str:
        layout, rules = self._layout, self._rules
        answer = rules.define("turn", one_of(self._free() if self._is_free else self._bound()))
        if layout.thinking == "off":
            return answer
        then = answer if self._is_free else f"{_SHORT_GAP}? {answer}"
        reasoning = rules.define("reasoning", one_of(self._reasoning(then)))
        if layout.thinking == "begun":
            return reasoning
        gap = rules.define("GAP", _GAP if self._is_free else f"{_SHORT_GAP}?")
        return one_of([answer, f"{self._until(gap, layout.style.start)} {reasoning}"])

    def _bound(self) -> list[str]:
        layout, rules = self._layout, self._rules
        markers = self._markers[:1] if layout.must_call else self._markers
        starts = [rules.literal(marker) for marker in markers] or [""]
        ways = [f"{start} {self._calls}" for start in starts] if self._calls else []
        if layout.schema is not None and not layout.must_call:
            ways.append(rules.answer(layout.schema))
        return ways

    def _free(self) -> list[str]:
        form, rules = self._form, self._rules
        if not isinstance(form, UnmarkedFormat):
            text = rules.define("TEXT", without(self._unwritable()))
            return [text, *self._into_calls(text)]
        ways = []
        for tool in self._layout.tools:
            head = rules.define("head", f"{_GAP} /{form.head(tool.name)}/", lazy=True)
            ways.append(f"{head} {form.grammar_behind_head(rules, tool)}")
        return [rules.define("TEXT", self._text_without_heads(form, self._layout.barred)), *ways]

    def _text_without_heads(self, form: UnmarkedFormat, names: Sequence[str]) -> str:
        heads = [f"/{form.head(name)}/" for name in names]
        return f"{ANYTHING} & ~({_GAP} {one_of(heads)} {ANYTHING})" if heads else ANYTHING

    def _reasoning(self, then: str) -> list[str]:
        """A model that begins a call has finished reasoning, whether or not it said so."""
        text = self._rules.define("THOUGHT", without(self._unwritable()))
        closed = f"{self._until(text, self._layout.style.end)} {then}"
        return [closed, *self._into_calls(text), *([text] if self._is_free else [])]

    def _unwritable(self) -> list[str]:
        """Markers with a token of their own, spelled out; or all markup, if calls are barred."""
        if self._form and not self._layout.tools:
            # Without the closing bracket, or a model would write <tool_calls> instead.
            return [text.rstrip(">]") for text in (*self._form.markers, *self._form.markup)]
        return [marker for marker in self._markers if self._rules.special(marker)]

    def _into_calls(self, text: str) -> list[str]:
        rules, ways = self._rules, []
        for marker in self._markers:
            token = rules.special(marker)
            start = f"{text} {token}" if token else self._spelled(text, marker)
            ways.append(f"{start} {self._calls}")
        return ways

    def _until(self, text: str, marker: str) -> str:
        token, spelled = self._rules.special(marker), self._spelled(text, marker)
        return one_of([f"{text} {token}", spelled]) if token else spelled

    def _spelled(self, text: str, marker: str) -> str:
        return self._rules.define("marked", f"{text} {as_json(marker)}", lazy=True)
