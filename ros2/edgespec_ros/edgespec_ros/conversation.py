"""A question in, and sentences out."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from edgespec_ros.calls import Calls
from edgespec_ros.client import Answer, Call
from edgespec_ros.history import History
from edgespec_ros.requests import Request
from edgespec_ros.sentences import Sentences

OUTPUTS = ("sentence", "answer", "error")


@dataclass
class _Exchange:
    question: str
    sentences: Sentences = field(default_factory=Sentences)
    said: list[str] = field(default_factory=list)
    call: Call | None = None


class Conversation:
    """A new question ends the answer before it, as when a visitor interrupts."""

    def __init__(self, calls: Calls, publish: Callable[[str, str], None]) -> None:
        """`publish` takes one of OUTPUTS, and its text."""
        self._calls, self._publish, self._history = calls, publish, History()
        self._current: _Exchange | None = None
        self._lock = threading.Lock()

    def ask(self, question: str) -> None:
        with self._lock:
            self._interrupt()
            if not question.strip():
                return
            self._current = exchange = _Exchange(question)
            parameters = self._calls.parameters
            request = Request(
                exchange.question,
                history=self._history.recall(parameters.forget_after_s),
                priority=parameters.question_priority,
            )
            exchange.call = self._calls.start(
                request,
                self._calls.camera.is_on,
                lambda text: self._hear(exchange, text),
                lambda answer: self._finish(exchange, answer),
            )

    def reset(self) -> None:
        with self._lock:
            self._interrupt()
            self._history.clear()

    def _interrupt(self) -> None:
        exchange, self._current = self._current, None
        if exchange and exchange.call:
            exchange.call.stop()
            if exchange.said:
                self._history.add(exchange.question, " ".join(exchange.said))

    def _hear(self, exchange: _Exchange, text: str) -> None:
        with self._lock:
            if exchange is self._current:
                self._say(exchange, exchange.sentences.add(text))

    def _finish(self, exchange: _Exchange, answer: Answer) -> None:
        with self._lock:
            if exchange is not self._current:
                return
            self._current = None
            if answer.error:
                self._publish("error", answer.error)
                return
            self._say(exchange, exchange.sentences.finish())
            self._history.add(exchange.question, answer.text)
            self._publish("answer", answer.text)

    def _say(self, exchange: _Exchange, sentences: list[str]) -> None:
        for sentence in sentences:
            exchange.said.append(sentence)
            self._publish("sentence", sentence)
