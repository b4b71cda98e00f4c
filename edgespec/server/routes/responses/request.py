"""A request for a response, and the chat that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationError, model_validator

from edgespec.errors import PromptError
from edgespec.server.job_response import Json
from edgespec.server.refusals import ApiError
from edgespec.server.routes.chat import ChatRequest, Detail, Function, few_parts
from edgespec.server.routes.protocol import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Alternatives,
    AnswerRequest,
    Closed,
    Count,
    Items,
    Open,
    Truncation,
)

_LOGPROBS = "message.output_text.logprobs"


class Part(Open):
    type: Literal["input_text", "output_text", "text", "refusal", "input_image"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Detail | None = None
    file_id: str | None = None

    @model_validator(mode="after")
    def _has_its_image(self) -> "Part":
        if self.type == "input_image" and self.image_url is None:
            raise ValueError("an image needs an image_url, since the server keeps no files")
        return self

    def for_chat(self) -> Json:
        if self.type == "input_image":
            detail = {"detail": self.detail} if self.detail else {}
            return {"type": "image_url", "image_url": {"url": self.image_url} | detail}
        return {"type": "text", "text": self.text or self.refusal or ""}


class MessageItem(Open):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part]


class CallItem(Open):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Open):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[Part]


class Thought(Open):
    text: str


class ReasoningItem(Open):
    type: Literal["reasoning"]
    content: Items[Thought] | None = None
    summary: Items[Thought] | None = None


def _kind(item: object) -> str:
    kind = item.get("type") if isinstance(item, Mapping) else getattr(item, "type", None)
    return str(kind or "message")[:50]


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_kind),
]


class FunctionTool(Function):
    type: Literal["function"]
    output_schema: dict[str, Any] | None = None
    defer_loading: Literal[False] | None = None

    def for_chat(self) -> Json:
        function = self.model_dump(include=set(Function.model_fields), exclude_none=True)
        return {"type": "function", "function": function}


class ChosenTool(Closed):
    type: Literal["function"]
    name: str

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class ChosenTools(Closed):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Items[ChosenTool], Field(max_length=MOST_TOOLS)]

    def for_chat(self) -> Json:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class PlainFormat(Closed):
    type: Literal["text", "json_object"]

    def for_chat(self) -> Json:
        return {"type": self.type}


class SchemaFormat(Closed):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None

    def for_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.definition}}


class Text(Closed):
    format: PlainFormat | SchemaFormat | None = None
    verbosity: str | None = None


class Reasoning(Closed):
    effort: str | None = None
    # Hints. The reasoning comes back whole, and the template decides which of it is read again.
    summary: str | None = Field(None, exclude=True)
    generate_summary: str | None = Field(None, exclude=True)
    context: str | None = Field(None, exclude=True)


class ResponseRequest(AnswerRequest):
    input: Annotated[
        str | Annotated[Items[Item], Field(max_length=MOST_MESSAGES)], BeforeValidator(few_parts)
    ] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[Items[FunctionTool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTool | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: Text | None = None
    reasoning: Reasoning | None = None
    truncation: Truncation | None = None
    include: Items[str] | None = None
    top_logprobs: Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    n: Literal[1] = 1
    background: Literal[False] | None = None
    # It limits only OpenAI's own tools.
    max_tool_calls: int | None = None
    prompt_cache_options: dict[str, Any] | None = None

    def messages(self) -> list[Json]:
        """Its input. Reasoning, text and calls in a row are one turn of the assistant's."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}] if self.input else []
        messages: list[Json] = []

        def answer(*, before: tuple[str, ...] = ()) -> Json:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or any(key in last for key in before):
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, ReasoningItem):
                if text := "".join(part.text for part in item.content or item.summary or ()):
                    later = ("reasoning_content", "content", "tool_calls")
                    answer(before=later)["reasoning_content"] = text
            elif isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                answer().setdefault("tool_calls", []).append(call)
            elif isinstance(item, ResultItem):
                result = {"tool_call_id": item.call_id, "content": _content(item.output)}
                messages.append({"role": "tool"} | result)
            elif item.role == "assistant":
                answer(before=("content",))["content"] = _content(item.content)
            else:
                messages.append({"role": item.role, "content": _content(item.content)})
        return messages

    def as_chat(self, messages: list[Json]) -> ChatRequest:
        """`messages` are the whole conversation, but for the instructions."""
        if not messages:
            raise PromptError("The input is empty; give some text for the model to answer.")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        shared = {*AnswerRequest.model_fields, "truncation", "chat_template_kwargs"}
        choice, form = self.tool_choice, self.text and self.text.format
        own = {
            "messages": system + messages,
            "max_completion_tokens": self.max_output_tokens,
            "tools": [tool.for_chat() for tool in self.tools or ()],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "logprobs": bool(self.top_logprobs) or _LOGPROBS in (self.include or ()),
            "top_logprobs": self.top_logprobs,
        } | ({"response_format": form.for_chat()} if form else {})
        try:
            return ChatRequest.model_validate(self.model_dump(include=shared, by_alias=True) | own)
        except ValidationError as error:
            raise ApiError.of_fields(error.errors()) from error


def _content(given: str | list[Part]) -> str | list[Json]:
    return given if isinstance(given, str) else [part.for_chat() for part in given]
