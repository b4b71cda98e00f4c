"""What the requests share. A field that a request does not list is refused, unless it is null."""

import itertools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from edgespec.decoding.options import MOST_TOP_LOGPROBS, GenerationKeywords
from edgespec.errors import OptionError
from edgespec.text.prompt import Prompt

MOST_STOP_STRINGS, LONGEST_STOP_STRING = 32, 256
MOST_MESSAGES, MOST_TOOLS, MOST_BIASES = 4096, 128, 1024
MOST_CHOICES, MOST_PARTS = 128, 16_384

T = TypeVar("T")
# Describing each of 300,000 faults would take seconds, and only the first is reported.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Annotated[Items[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP_STRING)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES)]
Truncation = Literal["auto", "disabled"]
Biases = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


def _few_biases(given: object) -> object:
    if isinstance(given, dict) and len(given) > MOST_BIASES:
        raise ValueError(f"it has over {MOST_BIASES} tokens")
    return given


class Closed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Many clients write out every field that they know, with null for those not set."""
        if not isinstance(given, dict):
            return given
        fields = ((key, value) for key, value in given.items() if value is not None)
        # Beyond that many, one is unknown anyway.
        return dict(itertools.islice(fields, len(cls.model_fields) + 1))


class Open(BaseModel):
    """Clients send an earlier answer back with whatever their library added to it."""

    model_config = ConfigDict(strict=True, extra="ignore")


class JsonSchema(Closed):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def resolved(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise OptionError(
                "response_format.json_schema goes with the type json_schema; give both or neither."
            )
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Closed):
    definition: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    # They concern vLLM's other libraries, and spacing, which is fixed here.
    disable_fallback: bool | None = Field(None, exclude=True)
    disable_any_whitespace: bool | None = Field(None, exclude=True)
    disable_additional_properties: Literal[False] | None = Field(None, exclude=True)


class StreamOptions(Closed):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class QueuedRequest(Closed):
    """Of any route whose work waits in the queue."""

    model: str | None = None
    priority: int = 0
    timeout_s: Annotated[float, Field(gt=0)] | None = None


class AnswerRequest(QueuedRequest):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Biases, BeforeValidator(_few_biases)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MOST_STOP_STRINGS)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    n: Choices = 1
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    # Hints and labels, for OpenAI, llama.cpp, Ollama and vLLM. A server need not act on them.
    metadata: dict[str, Any] | None = None
    prediction: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    verbosity: str | None = None
    cache_prompt: bool | None = None
    id_slot: int | None = None
    keep_alive: str | float | None = None
    request_id: str | None = None

    def caller_labels(self) -> list[str | None]:
        """Requests that differ in one of these share no cached prompt and no drafter."""
        return [self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt]

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def prompt_count(self) -> int:
        return 1

    def keywords(self) -> GenerationKeywords:
        outputs = self.structured_outputs
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return GenerationKeywords(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            # With 0, only the likeliest token is left. Other servers keep all for a top_k of -1.
            top_p=None if self.top_p is None else max(self.top_p, 1e-9),
            top_k=self.top_k and max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            seed=self.seed and self.seed % 2**64,
            # An empty field in a client's settings comes as an empty string.
            stop=stop and list(filter(None, stop)),
            schema=self.response_format.resolved() if self.response_format else None,
            structured_outputs=outputs.model_dump(by_alias=True) if outputs else None,
        )


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: ErrorDetail


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "A refusal"},
    503: {"model": Error, "description": "Loading or stopping"},
}
ANSWERS = ERRORS | {200: {"description": "As OpenAI's", "content": {"text/event-stream": {}}}}
