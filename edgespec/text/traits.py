"""What a chat template can express, found by rendering small conversations."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from edgespec.errors import PromptError
from edgespec.text.formats.base import (
    SAMPLE_ID,
    SAMPLE_KEY,
    SAMPLE_NAME,
    SAMPLE_VALUE,
    CallFormat,
    Sample,
    as_json,
)
from edgespec.text.formats.detection import known_format
from edgespec.text.reasoning import EFFORTS
from edgespec.text.template import ChatTemplate

Turn = dict[str, Any]

_PARAMETERS = {
    "type": "object",
    "properties": {SAMPLE_KEY: {"type": "string", "description": "A key."}},
    "required": [SAMPLE_KEY],
}
_FUNCTION = {"name": SAMPLE_NAME, "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "zqquestion"}
_ANSWER = {"role": "assistant", "content": "zqanswer"}
_PIECE = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", re.DOTALL)
_NO_REASONING = re.compile(r"\s*(<think>)?\s*(</think>)?\s*")


class Traits:
    """Each is found at its first use."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._efforts: dict[str, str | None] = {}

    @functools.cached_property
    def sample(self) -> Sample:
        return self._calling[0]

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        return known_format(self.sample)

    @property
    def wants_arguments_as_text(self) -> bool:
        return self._calling[1]

    @property
    def wants_null_content(self) -> bool:
        """Beside calls."""
        return self._calling[2] is None

    @functools.cached_property
    def lists_tools(self) -> bool:
        return SAMPLE_NAME in self._render([_QUESTION], _TOOLS)

    @functools.cached_property
    def takes_bare_tools(self) -> bool:
        """Those without a description or parameters."""
        bare = {"type": "function", "function": {"name": SAMPLE_NAME}}
        return bool(self._render([_QUESTION], [bare]))

    @functools.cached_property
    def takes_any_id(self) -> bool:
        return bool(self._render(self._round("call_" + SAMPLE_ID), _TOOLS))

    @functools.cached_property
    def takes_malformed_arguments(self) -> bool:
        """Text that is not JSON, as a model once wrote it."""
        turn = _calling_turn([SAMPLE_ID], True, self._calling[2])
        return SAMPLE_VALUE in self._render([_QUESTION, turn], _TOOLS, opens_answer=False)

    @functools.cached_property
    def shows_results(self) -> bool:
        return "zqresult" in self._render(self._round(SAMPLE_ID), _TOOLS)

    @functools.cached_property
    def shows_lone_results(self) -> bool:
        """Those that follow no call."""
        return "zqresult" in self._render([_QUESTION, _ANSWER, self._round(SAMPLE_ID)[-1]], _TOOLS)

    @functools.cached_property
    def takes_user_after_result(self) -> bool:
        text = self._render([*self._round(SAMPLE_ID), _QUESTION], _TOOLS)
        if not self.has_results_in_answer:
            return bool(text)
        plain = self._render([_QUESTION, _ANSWER, _QUESTION], _TOOLS)
        return text.endswith(plain.partition(_ANSWER["content"])[2])

    @functools.cached_property
    def has_results_in_answer(self) -> bool:
        """Whether the text beside a call is shown after its result, as the end of the answer."""
        question, call, result = self._round(SAMPLE_ID)
        text = self._render([question, call | _ANSWER, result], _TOOLS)
        return _ANSWER["content"] in text.partition("zqresult")[2]

    @functools.cached_property
    def joins_text_to_call(self) -> bool:
        """Whether an answer and a call in the next message are shown as one turn."""
        text = self._render([_QUESTION, _ANSWER, self._round(SAMPLE_ID)[1]], _TOOLS)
        return _ANSWER["content"] + self.sample.call in text

    @functools.cached_property
    def reasoning_key(self) -> str:
        def is_shown(key: str) -> bool:
            turns = [_QUESTION, _ANSWER | {key: "zqthought"}]
            return "zqthought" in self._render(turns, opens_answer=False)

        return next(filter(is_shown, ("reasoning_content", "thinking")), "reasoning_content")

    @functools.cached_property
    def shows_system(self) -> bool:
        return self._shows("system", "user")

    @functools.cached_property
    def shows_later_system(self) -> bool:
        return self._shows("system", "system", "user", "assistant", "system", "user")

    @functools.cached_property
    def shows_repeated_roles(self) -> bool:
        return self._shows("user", "user", "assistant", "assistant", "user")

    @functools.cached_property
    def shows_greeting(self) -> bool:
        """An assistant's turn before the first of the user."""
        return self._shows("assistant", "user")

    @functools.cached_property
    def takes_empty_answers(self) -> bool:
        return bool(self._render([_QUESTION, _ANSWER | {"content": ""}, _QUESTION]))

    def nearest_effort(self, effort: str) -> str | None:
        """Templates that read `reasoning_effort` each refuse other levels."""
        if effort not in self._efforts:
            wish = EFFORTS.index(effort)
            levels = [level for level in EFFORTS if level != "none" or effort == "none"]
            levels.sort(key=lambda level: abs(EFFORTS.index(level) - wish))
            taken = (e for e in levels if self._render([_QUESTION], reasoning_effort=e))
            self._efforts[effort] = next(taken, None)
        return self._efforts[effort]

    @functools.cached_property
    def _calling(self) -> tuple[Sample, bool, str | None]:
        """The sample, and the forms of the arguments and of the content that gave it."""
        shown = []
        for as_text, content in ((False, ""), (True, ""), (False, None), (True, None)):
            one, two = (
                self._in_place_of_text(_calling_turn([SAMPLE_ID] * count, as_text, content))
                for count in (1, 2)
            )
            if SAMPLE_NAME in one or SAMPLE_VALUE in one:
                two = two if len(two) > len(one) else ""
                shown.append((Sample(one, two, ""), as_text, content))
        described = Sample("", "", self._render([_QUESTION], _TOOLS) if self.lists_tools else "")
        known = [way for way in shown if known_format(way[0])]
        return next(iter(known + shown), (described, False, ""))

    def _in_place_of_text(self, turn: Turn) -> str:
        ours, plain = (
            _PIECE.findall(self._render([_QUESTION, last], _TOOLS, opens_answer=False))
            for last in (turn, _ANSWER)
        )
        for _ in ("start", "end"):
            same = (i for i, (a, b) in enumerate(zip(ours, plain, strict=False)) if a != b)
            shared = next(same, min(len(ours), len(plain)))
            ours, plain = ours[shared:][::-1], plain[shared:][::-1]
        return _NO_REASONING.sub("", "".join(ours), count=1)

    def _round(self, call_id: str) -> list[Turn]:
        turn = _calling_turn([call_id], *self._calling[1:]) if self.sample.call else _ANSWER
        result = {"role": "tool", "content": "zqresult", "name": SAMPLE_NAME}
        return [_QUESTION, turn, result | {"tool_call_id": call_id}]

    def _shows(self, *roles: str) -> bool:
        turns = [{"role": role, "content": f"zqturn{index}"} for index, role in enumerate(roles)]
        text = self._render(turns) or self._render(turns, _TOOLS)
        return all(turn["content"] in text for turn in turns)

    def _render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        opens_answer: bool = True,
        **variables: object,
    ) -> str:
        try:
            return self.template.render(turns, tools, variables, opens_answer=opens_answer)
        except PromptError:
            return ""


def _calling_turn(ids: Sequence[str], as_text: bool, content: str | None) -> Turn:
    arguments = {SAMPLE_KEY: SAMPLE_VALUE}
    function = {"name": SAMPLE_NAME, "arguments": as_json(arguments) if as_text else arguments}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    return {"role": "assistant", "content": content, "tool_calls": calls}
