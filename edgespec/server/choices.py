"""The answers that one request asks for: `n` for each of its prompts."""

import itertools
from collections.abc import Generator

from edgespec.decoding.options import GenerationKeywords
from edgespec.decoding.results import Chunk
from edgespec.model import Cancellation, Model
from edgespec.server.protocol import AnswerRequest, CompletionRequest

Chunks = Generator[Chunk, None, None]


def stream_choices(
    model: Model, request: AnswerRequest, own: GenerationKeywords, caller: str, cancel: Cancellation
) -> Chunks:
    """One answer after another. Bad input is refused at once, in whichever prompt it is."""
    prompts, keywords = request.prompts(), request.keywords() | own
    raw, seed = isinstance(request, CompletionRequest), keywords.get("seed")

    def start(prompt: int, choice: int) -> Chunks:
        options = keywords | GenerationKeywords(
            seed=None if seed is None else (seed + choice) % 2**64
        )
        return model.stream(prompts[prompt], raw=raw, cancel=cancel, caller=caller, **options)

    if keywords.get("logprobs") is not None:
        model.input_processor.grammars.token_bytes(0)  # a failure must come before the answer
    first = start(0, 0)
    for prompt in prompts[1:]:
        model.stream(prompt, raw=raw)

    def chunks() -> Chunks:
        yield from first
        # Each is made in its turn, since a grammar's state can take megabytes.
        for place in list(itertools.product(range(len(prompts)), range(request.n)))[1:]:
            if cancel.is_set():
                return
            yield from start(*place)

    return chunks()
