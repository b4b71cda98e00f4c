"""From a string or a list of messages to token ids."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from edgespec.errors import OptionError, PromptError, PromptTooLongError
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import Protect, Tokenizer
from edgespec.text.tools import OWN_FORMAT, CallFormat, call_format, describe_tools

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]


# Encoding takes about 200 bytes per character, so a longer text is first measured in pieces.
_LONG_TEXT = 200_000
_DEEPEST = 100


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        special_tokens: Mapping[str, str],
        context: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._template_source = template
        self._special_tokens = special_tokens
        self._context = context
        self.call_format = call_format(template or "")

    def encode(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if raw:
            check_raw(prompt, system)
            if not prompt:
                raise _empty_prompt()
            return self._tokenizer.encode(self._bounded(_checked_text(str(prompt))))
        messages = _messages_of(prompt, system)
        extras = _map_strings([tools, variables or {}], _checked_text)

        def render(protect: Protect) -> str:
            protected = [
                _map_strings(
                    m, functools.partial(protect, from_visitor=m["role"] in ("user", "tool"))
                )
                for m in messages
            ]
            offered, named = _map_strings(extras, functools.partial(protect, from_visitor=True))
            # What a template has no place for goes into the messages' own text.
            describes_tools = bool(offered) and self.call_format is OWN_FORMAT
            if describes_tools or "tool_calls" not in (self._template_source or ""):
                protected = [_with_calls_as_text(m, self.call_format) for m in protected]
            if describes_tools:
                protected, offered = _with_instruction(protected, describe_tools(offered)), []
            return self._bounded(self._template.render(protected, offered, named))

        return self._tokenizer.encode_rendered(render)

    def _bounded(self, text: str) -> str:
        if len(text) > _LONG_TEXT and self._tokenizer.exceeds(text, self._context):
            raise PromptTooLongError(
                f"The prompt has {len(text)} characters, far more than fit a context of "
                f"{self._context} tokens; shorten it."
            )
        return text

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise PromptError(
                "This model has no chat template; use --raw (raw=True) to continue plain text."
            )
        return ChatTemplate(self._template_source, self._special_tokens)


def check_raw(prompt: Prompt, system: str | None) -> None:
    if system is not None or not isinstance(prompt, str):
        raise OptionError(
            "A raw prompt is one string, with no system message or roles; "
            "leave out --raw, or put everything into the prompt."
        )


def _messages_of(prompt: Prompt, system: str | None) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise PromptError(
            f"The prompt is of type {type(prompt).__name__}; give a string or a list of messages."
        )
    messages = [_normalised(message, index) for index, message in enumerate(prompt)]
    if not messages or (messages[-1]["role"] == "user" and not messages[-1]["content"].strip()):
        raise _empty_prompt()
    if system is not None:
        if messages[0]["role"] == "system":
            raise OptionError("There are two system messages; give `system` or the message.")
        messages.insert(0, _normalised({"role": "system", "content": system}, 0))
    checked: list[dict[str, Any]] = _map_strings(messages, _checked_text)
    return checked


def _normalised(message: object, index: int) -> dict[str, Any]:
    """Templates expect string contents and tool arguments as objects; clients send other forms."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(
            f'Message {index} has no role; write it as {{"role": "user", "content": "..."}}.'
        )
    normalised = {key: value for key, value in message.items() if value is not None}
    content = normalised.get("content", "")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f"The content of message {index} is not text; give a string.")
    if isinstance(calls := normalised.get("tool_calls"), list):
        normalised["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return normalised | {"content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _with_parsed_arguments(call: object) -> object:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _with_parsed_arguments(call["function"])}
    if isinstance(call.get("arguments"), str):
        # A model's malformed call still belongs to the history, so it is passed on as it is.
        with contextlib.suppress(ValueError, RecursionError):
            return {**call, "arguments": json.loads(call["arguments"] or "{}")}
    return call


def _with_calls_as_text(message: dict[str, Any], form: CallFormat) -> dict[str, Any]:
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or not calls:
        return message
    functions = [call.get("function", call) for call in calls if isinstance(call, Mapping)]
    text = form.write([function for function in functions if isinstance(function, Mapping)])
    return {"role": message["role"], "content": message["content"] + text}


def _with_instruction(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise PromptError(f"The prompt has data nested over {_DEEPEST} levels deep; flatten it.")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            _map_strings(k, change): _map_strings(v, change, depth + 1) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, depth + 1) for item in value]
    return value


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError("The prompt is not valid Unicode; give it as UTF-8 text.") from error
    return text


def _empty_prompt() -> PromptError:
    return PromptError("The prompt is empty; give some text for the model to answer.")
