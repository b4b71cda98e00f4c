"""What a caller gets back."""

from dataclasses import dataclass, field

from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.device.monitor import Conditions
from edgespec.text.tools import ToolCall


@dataclass(frozen=True)
class Result(Conditions):
    """A finished answer. docs/commands.md defines the fields, under `run --json`."""

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    steps: int
    mean_accepted: float
    ttft_s: float | None
    decode_tokens_per_s: float | None
    backend: str
    drafter: str
    seed: int | None
    expert_share: float | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    dropped_messages: int = 0


@dataclass(frozen=True)
class Chunk:
    """What one step added. The last chunk of an answer carries its result."""

    text: str
    token_ids: list[int]
    result: Result | None = None
    reasoning: str = ""
    #: So much of `text` came from accepted guesses. The rest is the step's own token.
    drafted_characters: int = 0
    logprobs: list[TokenLogprob] | None = None
