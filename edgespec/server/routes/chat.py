"""/v1/chat/completions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, get_args

from fastapi import FastAPI, Request
from pydantic import BaseModel, BeforeValidator, Field, model_validator
from starlette.responses import Response

from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.decoding.options import GenerationKeywords
from edgespec.decoding.results import Chunk, Result
from edgespec.errors import OptionError
from edgespec.server.job_response import Json
from edgespec.server.routes.answers import call_id
from edgespec.server.routes.choices import ChoiceBodies, answer_choices
from edgespec.server.routes.protocol import (
    ANSWERS,
    MOST_MESSAGES,
    MOST_PARTS,
    MOST_TOOLS,
    Alternatives,
    AnswerRequest,
    Closed,
    Count,
    Items,
    Open,
    Truncation,
)
from edgespec.server.state import State
from edgespec.text.prompt import Prompt

TextType = Literal["text", "input_text", "output_text", "refusal", "thinking", "reasoning"]
ImageType = Literal["image_url", "input_image"]
Detail = Literal["auto", "low", "high", "original"]


def few_parts(given: object) -> object:
    if isinstance(given, list):
        messages = (message for message in given if isinstance(message, dict))
        keys = ("content", "tool_calls", "output", "summary")
        lists = (message.get(key) for message in messages for key in keys)
        if sum(len(parts) for parts in lists if isinstance(parts, list)) > MOST_PARTS:
            raise ValueError(f"they have over {MOST_PARTS} parts and calls")
    return given


class ImageUrl(Open):
    url: str
    detail: Detail | None = None


class Part(Open):
    type: Literal[TextType, ImageType]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    detail: Detail | None = None

    @model_validator(mode="after")
    def _has_its_image(self) -> "Part":
        if self.type in get_args(ImageType) and self.image_url is None:
            raise ValueError("an image needs an image_url")
        return self


class CalledFunction(Open):
    name: str
    arguments: str | dict[str, Any] | None = None


class EarlierCall(Open):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Open):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    thinking: Any = None
    tool_calls: Items[EarlierCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: CalledFunction | None = None


class Function(Closed):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Closed):
    type: Literal["function"]
    function: Function
    cache_control: Any = None


class FunctionName(Closed):
    name: str


class NamedTool(Closed):
    type: Literal["function"]
    function: FunctionName


class ToolList(Closed):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedTool], Field(max_length=MOST_TOOLS)]


class AllowedTools(Closed):
    type: Literal["allowed_tools"]
    allowed_tools: ToolList


Messages = Annotated[
    Items[Message], Field(min_length=1, max_length=MOST_MESSAGES), BeforeValidator(few_parts)
]
Tools = Annotated[Items[Tool], Field(max_length=MOST_TOOLS)]


def dumped(items: Sequence[BaseModel] | None) -> list[Json]:
    return [item.model_dump(exclude_none=True) for item in items or ()]


class ChatRequest(AnswerRequest):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: Items[Literal["text"]] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    truncation: Truncation | None = None

    def turns(self) -> list[Json]:
        return dumped(self.messages)

    def prompts(self) -> list[Prompt]:
        return [self.turns()]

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
            tools=dumped(self.tools),
            tool_choice=choice.model_dump() if isinstance(choice, BaseModel) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            split_reasoning=True,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            truncation=self.truncation,
        )


class ChatBodies(ChoiceBodies):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _opening(self) -> Iterator[Json]:
        yield self._event(
            {"delta": {"role": "assistant", "content": ""}} | self._ending(None, None)
        )

    def _whole(self, result: Result) -> Json:
        return {"message": message_of(result)}

    def _parts(self, chunk: Chunk) -> Iterator[Json]:
        texts = {"reasoning_content": chunk.reasoning, "content": chunk.text}
        if chunk.text or chunk.reasoning or chunk.logprobs:
            yield {"delta": {key: text for key, text in texts.items() if text}}

    def _calls(self, result: Result) -> Iterator[Json]:
        for index, call in enumerate(_tool_calls(result)):
            yield {"delta": {"tool_calls": [call | {"index": index}]}}

    def _nothing(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        return {"content": logprob_entries(logprobs, self._token_bytes), "refusal": None}


def message_of(result: Result) -> Json:
    message: Json = {"role": "assistant", "content": result.text, "refusal": None}
    if result.reasoning:
        message["reasoning_content"] = result.reasoning
    if result.tool_calls:
        message |= {"content": result.text or None, "tool_calls": _tool_calls(result)}
    return message


def logprob_entries(
    logprobs: Sequence[TokenLogprob], token_bytes: Callable[[int], bytes]
) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        data = token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    return [
        entry(own.token_id, own.logprob) | {"top_logprobs": [entry(*pair) for pair in own.top]}
        for own in logprobs
    ]


def _tool_calls(result: Result) -> list[Json]:
    return [{"id": call_id(), "type": "function", "function": vars(c)} for c in result.tool_calls]


def add_routes(app: FastAPI, state: State) -> None:
    @app.post("/v1/chat/completions", responses=ANSWERS)
    async def chat_completions(request: ChatRequest, http: Request) -> Response:
        return await answer_choices(state, request, http, ChatBodies, raw=False)
