"""Models that are compared take turns, so that the machine's drift reaches all alike."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from edgespec import Chunk, Model, Result

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Tally:
    results: list[Result] = field(default_factory=list)
    #: Of all threads, with the prompts.
    cpu_seconds: float = 0.0


def answer_in_turns(
    models: Mapping[Key, Model],
    questions: Sequence[str],
    *,
    turn_tokens: float = math.inf,
    after_each: Callable[[], object] = lambda: None,
    **options: Any,
) -> dict[Key, Tally]:
    """Greedily. A turn is a whole answer, or `turn_tokens` of it. The order alternates."""
    tallies = {key: Tally() for key in models}
    for index, question in enumerate(questions):
        order = list(models)[:: -1 if index % 2 else 1]
        streams = {key: models[key].stream(question, temperature=0, **options) for key in order}
        while streams:
            for key, stream in list(streams.items()):
                start = time.process_time()
                result = _advance(stream, turn_tokens)
                tallies[key].cpu_seconds += time.process_time() - start
                if result:
                    tallies[key].results.append(result)
                    del streams[key]
        after_each()
    return tallies


def identical_answers(ours: Tally, theirs: Tally) -> str:
    pairs = zip(ours.results, theirs.results, strict=True)
    same = sum(a.token_ids == b.token_ids for a, b in pairs)
    return f"identical answers: {same} of {len(ours.results)}"


def _advance(stream: Iterator[Chunk], tokens: float) -> Result | None:
    for chunk in stream:
        tokens -= len(chunk.token_ids)
        if chunk.result or tokens <= 0:
            return chunk.result
    return None
