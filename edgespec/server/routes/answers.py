"""What the routes that generate text share."""

import contextlib
import secrets
from collections.abc import Generator

from edgespec.decoding.generation import Generation
from edgespec.decoding.options import GenerationKeywords
from edgespec.decoding.results import Chunk, Result
from edgespec.server.image_hosts import allow_fetching
from edgespec.server.job_response import Json
from edgespec.server.places import Hold
from edgespec.server.scheduler import Job
from edgespec.server.state import State
from edgespec.text.prompt import Prompt

# Of a result, beside OpenAI's own fields.
_FIGURES = (
    "steps",
    "mean_accepted",
    "ttft_s",
    "decode_tokens_per_s",
    "seed",
    "dropped_messages",
    "watts",
    "joules_per_token",
    "energy_reliable",
    "peak_celsius",
    "throttled",
)

# An urgent request may wait for the chunk in progress. A CPU is bound by arithmetic at this length
# already, while a GPU needs longer chunks.
_CPU_CHUNK_ROWS = 32


def make_generation(
    state: State, prompt: Prompt, keywords: GenerationKeywords, hold: Hold, *, raw: bool = False
) -> Generation:
    """With the operator's settings for what the request leaves open."""
    settings = state.settings
    if state.model.takes_images:
        allow_fetching(prompt, settings.image_hosts, hold)
    truncation = keywords.get("truncation") or settings.truncation
    own = GenerationKeywords(
        cactus_delta=settings.cactus_delta,
        truncation=truncation,
        image_detail=settings.image_detail,
    )
    return state.model.input_processor.make(prompt, None, raw, keywords | own)


def answer_steps(
    state: State, generation: Generation, job: Job, caller: str, *, streams: bool
) -> Generator[Chunk | None, None, None]:
    model, rows = state.model, state.settings.prefill_chunk
    rows = rows or (None if model.on_gpu else _CPU_CHUNK_ROWS)
    steps = model.steps(generation, job, caller, rows, job.preempting)
    with contextlib.closing(steps) as chunks:
        for chunk in chunks:
            if chunk.result:
                state.count_result(chunk.result)
            yield chunk if chunk.result or (streams and generation.chosen) else None


def figures(result: Result) -> Json:
    return {name: getattr(result, name) for name in _FIGURES}


def call_id() -> str:
    # Mistral's template refuses an id that is not of nine letters and digits.
    return secrets.token_hex(5)[:9]
