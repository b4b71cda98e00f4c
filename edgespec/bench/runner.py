"""Asks every question of every method, in turn."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence

from edgespec.bench.journal import Answers, Journal
from edgespec.bench.methods import Method, ServerError
from edgespec.bench.questions import Question
from edgespec.bench.turn import Turn
from edgespec.decoding.options import GenerationKeywords
from edgespec.errors import PromptError
from edgespec.text.prompt import Message

logger = logging.getLogger(__name__)

_WARM_UPS, _WARM_UP_TOKENS = 3, 16


class Runner:
    """The first method is the baseline."""

    def __init__(
        self, methods: Sequence[Method], options: GenerationKeywords, journal: Journal
    ) -> None:
        self._methods, self._options, self._journal = methods, options, journal

    def run(
        self, questions: Sequence[Question], repeats: int, progress: Callable[[int, int], None]
    ) -> None:
        journal, is_warm = self._journal, False
        for repeat in range(repeats):
            is_done = [
                (repeat, q.question_id) in journal.answers or q.question_id in journal.skipped
                for q in questions
            ]
            if all(is_done):
                continue
            if not is_warm:
                self._warm_up(questions)
                is_warm = True
            for method in self._methods:
                method.start_cold()
            for index, question in enumerate(questions):
                if is_done[index]:
                    self._recall(question, journal.answers.get((repeat, question.question_id), {}))
                else:
                    self._ask_all(question, repeat, first=index)
                progress(repeat * len(questions) + index + 1, repeats * len(questions))

    def _warm_up(self, questions: Sequence[Question]) -> None:
        options = self._options | {"max_tokens": _WARM_UP_TOKENS}
        for method in self._methods:
            method.start_cold()
        for question in questions:
            # A server may remember a prompt, and would then skip its prefill when it counts.
            other = dataclasses.replace(question, turns=tuple(f"Hi. {t}" for t in question.turns))
            try:
                for _ in range(_WARM_UPS):
                    self._collect(other, options, first=0)
            except PromptError:
                continue
            return

    def _ask_all(self, question: Question, repeat: int, first: int) -> None:
        seed = ((self._options.get("seed") or 0) + repeat) % 2**64
        try:
            answers = self._collect(question, self._options | {"seed": seed}, first)
        except PromptError as error:
            logger.warning("Skipping question %d for all methods. %s", question.question_id, error)
            self._journal.add_skip(question.question_id, str(error).partition(";")[0])
        else:
            self._journal.add_answers(repeat, question.question_id, answers)

    def _collect(self, question: Question, options: GenerationKeywords, first: int) -> Answers:
        """The baseline goes first, to touch the memory that all share. The others rotate."""
        baseline, *others = (m for m in self._methods if m.name not in self._journal.failed)
        first %= max(len(others), 1)
        answers: Answers = {}
        for method in (baseline, *others[first:], *others[:first]):
            turns: list[Turn] = []
            try:
                for messages in _conversation(question, turns):
                    turns.append(method.answer(messages, options))
                answers[method.name] = turns
            except ServerError as error:
                logger.warning(
                    "Going on without %s, since %s; use a new --output to ask it again.",
                    method.name,
                    error,
                )
                self._journal.add_failure(method.name, str(error))
        return answers

    def _recall(self, question: Question, answers: Answers) -> None:
        for method in self._methods:
            turns = answers.get(method.name, [])
            for turn, messages in zip(turns, _conversation(question, turns), strict=False):
                method.recall(messages, turn)


def _conversation(question: Question, turns: list[Turn]) -> Iterator[list[Message]]:
    """The messages before each turn. `turns` must hold the method's own earlier answers by then."""
    messages: list[Message] = []
    for index, text in enumerate(question.turns):
        if index:
            messages.append({"role": "assistant", "content": turns[index - 1].text})
        messages.append({"role": "user", "content": text})
        yield list(messages)
