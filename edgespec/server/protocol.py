"""The requests of the API. A field that is not listed here is refused, unless it is null."""

import itertools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from edgespec.decoding.options import MOST_TOP_LOGPROBS, GenerationKeywords
from edgespec.errors import OptionError
from edgespec.text.prompt import Prompt

MOST_STOP_STRINGS, LONGEST_STOP_STRING = 32, 256
MOST_MESSAGES, MOST_TOOLS, MOST_BIASES = 4096, 128, 1024
MOST_CHOICES, MOST_PARTS = 128, 16_384
_COMPLETION_TOKENS = 16  # OpenAI's default

T = TypeVar("T")
# Describing each of 200,000 faults would take seconds, and only the first is reported.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Annotated[Items[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP_STRING)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES)]
Biases = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


def _few_biases(given: object) -> object:
    if isinstance(given, dict) and len(given) > MOST_BIASES:
        raise ValueError(f"it has over {MOST_BIASES} tokens")
    return given


def _few_parts(given: object) -> object:
    if isinstance(given, list):
        messages = (message for message in given if isinstance(message, dict))
        lists = (message.get(key) for message in messages for key in ("content", "tool_calls"))
        if sum(len(parts) for parts in lists if isinstance(parts, list)) > MOST_PARTS:
            raise ValueError(f"they have over {MOST_PARTS} parts and calls")
    return given


class _Closed(BaseModel):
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


class _Open(BaseModel):
    """Clients send an earlier answer back with whatever their library added to it."""

    model_config = ConfigDict(strict=True, extra="ignore")


class TextPart(_Open):
    type: Literal["text", "input_text", "output_text", "refusal", "thinking", "reasoning"]
    text: str | None = None
    refusal: str | None = None


class CalledFunction(_Open):
    name: str
    arguments: str | dict[str, Any] | None = None


class EarlierCall(_Open):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    thinking: Any = None
    tool_calls: Items[EarlierCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: CalledFunction | None = None


class Function(_Closed):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Closed):
    type: Literal["function"]
    function: Function
    cache_control: Any = None


class FunctionName(_Closed):
    name: str


class NamedTool(_Closed):
    type: Literal["function"]
    function: FunctionName


class ToolList(_Closed):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedTool], Field(max_length=MOST_TOOLS)]


class AllowedTools(_Closed):
    type: Literal["allowed_tools"]
    allowed_tools: ToolList


class JsonSchema(_Closed):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(_Closed):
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


class StructuredOutputs(_Closed):
    definition: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    # They concern vLLM's other libraries, and spacing, which is fixed here.
    disable_fallback: bool | None = Field(None, exclude=True)
    disable_any_whitespace: bool | None = Field(None, exclude=True)
    disable_additional_properties: Literal[False] | None = Field(None, exclude=True)


class StreamOptions(_Closed):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class AnswerRequest(_Closed):
    model: str | None = None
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
    timeout_s: Annotated[float, Field(gt=0)] | None = None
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
    priority: int | None = None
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


class ChatRequest(AnswerRequest):
    messages: Annotated[
        Items[Message], Field(min_length=1, max_length=MOST_MESSAGES), BeforeValidator(_few_parts)
    ]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[Items[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: Items[Literal["text"]] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def prompts(self) -> list[Prompt]:
        return [[message.model_dump(exclude_none=True) for message in self.messages]]

    def keywords(self) -> GenerationKeywords:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs needs logprobs; set logprobs to true.")
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise OptionError(
                "add_generation_prompt must be the opposite of continue_final_message; "
                "leave it out."
            )
        choice = self.tool_choice
        return super().keywords() | GenerationKeywords(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools or ()],
            tool_choice=choice.model_dump() if isinstance(choice, BaseModel) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            split_reasoning=True,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
        )


class CompletionRequest(AnswerRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[Items[str | TokenIds], Field(min_length=1, max_length=MOST_CHOICES)]
    )
    logprobs: Alternatives | None = None
    best_of: Choices | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    def prompt_count(self) -> int:
        return len(self.prompts())

    def keywords(self) -> GenerationKeywords:
        if (self.best_of or 1) > self.n:
            raise OptionError("best_of above n is not supported; ask for n, and choose yourself.")
        if (count := self.n * self.prompt_count()) > MOST_CHOICES:
            raise OptionError(
                f"The request asks for {count} answers, and the limit is {MOST_CHOICES}; split it."
            )
        return super().keywords() | GenerationKeywords(
            max_tokens=self.max_tokens or _COMPLETION_TOKENS, logprobs=self.logprobs
        )


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: ErrorDetail
