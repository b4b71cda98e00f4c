"""The things that are compared, and our own drafters as such."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import psutil

from edgespec.bench.turn import Turn, ends_in_a_loop
from edgespec.decoding.options import GenerationKeywords
from edgespec.drafters.select import DRAFTERS
from edgespec.model_factory import ModelFactory
from edgespec.opening import LoadedModel
from edgespec.text.prompt import Message, Prompt


class ServerError(Exception):
    """Its argument says what the server did."""


class Method(ABC):
    name: str

    def start_cold(self) -> None:  # noqa: B027
        """Forgets all that earlier answers taught."""

    def recall(self, messages: Sequence[Message], turn: Turn) -> None:  # noqa: B027
        """Learns from an answer that was given before an interruption."""

    @abstractmethod
    def answer(self, messages: Sequence[Message], options: GenerationKeywords) -> Turn: ...


def as_prompt(target: LoadedModel, messages: Sequence[Message]) -> Prompt:
    """A model with no chat template continues the conversation as plain text."""
    return messages if target.has_template else "\n\n".join(m["content"] for m in messages)


def prompt_ids(target: LoadedModel, messages: Sequence[Message]) -> list[int]:
    return target.encoder.encode(as_prompt(target, messages), raw=not target.has_template)


class MemoryMeter:
    """All methods share one process. So a method's peak leaves out what the other drafters took."""

    def __init__(self) -> None:
        self._taken: dict[str, int] = {}
        self._process, self._before = psutil.Process(), 0

    def start(self) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._before = self._process.memory_info().rss

    def stop(self, drafter: str | None) -> int:
        """What the baseline takes, such as pages of the KV cache, every method needs."""
        now = self._process.memory_info().rss
        if drafter is not None:
            self._taken[drafter] = self._taken.get(drafter, 0) + now - self._before
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        others = sum(max(taken, 0) for name, taken in self._taken.items() if name != drafter)
        return (1024 * int(peak[1]) if peak else now) - others


class LocalMethod(Method):
    def __init__(
        self, name: str, drafter: str, rows: int | None, factory: ModelFactory, meter: MemoryMeter
    ) -> None:
        self.name = name
        self._drafter, self._rows, self._factory, self._meter = drafter, rows, factory, meter
        self._account = None if drafter == "none" else name

    def start_cold(self) -> None:
        self._meter.start()
        self._model = self._factory.model(self._drafter, self._rows)
        self._meter.stop(self._account)

    def recall(self, messages: Sequence[Message], turn: Turn) -> None:
        if DRAFTERS[self._drafter].learns:
            self._model.learn(prompt_ids(self._factory.target, messages), turn.token_ids or [])

    def answer(self, messages: Sequence[Message], options: GenerationKeywords) -> Turn:
        target, small = self._factory.target, self._factory.resources.draft_model
        # Each turn is prefilled from scratch, and other methods have used the same backend.
        self._model.forget_cache()
        if small:
            small.forget()
        self._meter.start()
        prompt = as_prompt(target, messages)
        chunks = list(self._model.stream(prompt, raw=not target.has_template, **options))
        peak, result = self._meter.stop(self._account), chunks[-1].result
        assert result is not None
        assert result.ttft_s is not None
        decoded = round(result.mean_accepted * result.steps)
        lengths = [len(chunk.token_ids) for chunk in chunks]
        lengths[-1] += decoded + 1 - result.new_tokens
        speed, text = result.decode_tokens_per_s, result.text.strip()
        return Turn(
            text=text,
            new_tokens=decoded + 1,
            wall_time=result.ttft_s + (decoded / speed if speed else 0),
            ttft_s=result.ttft_s,
            accept_lengths=lengths,
            recounted_tokens=len(target.tokenizer.encode(text)) - 1,
            loops=ends_in_a_loop(result.token_ids),
            peak_memory_bytes=peak - self._factory.bytes_unused_by(self._drafter),
            token_ids=result.token_ids,
            watts=result.watts,
            throttled=result.throttled,
        )
