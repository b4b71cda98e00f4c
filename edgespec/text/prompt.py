"""From a string or a list of messages to token ids."""

import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from edgespec.errors import OptionError, PromptError, PromptTooLongError
from edgespec.text.fitting import fitted, fitted_tools, with_instruction
from edgespec.text.formats.base import CallFormat
from edgespec.text.formats.detection import refusal
from edgespec.text.formats.fallback import FALLBACK, describe_tools, retell, with_results_from_user
from edgespec.text.history import Turn, normalised
from edgespec.text.image_parts import MarkedImages
from edgespec.text.reasoning import ReasoningStyle
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import Protect, Tokenizer
from edgespec.text.traits import Traits

Message = Mapping[str, Any]
#: Token ids are a raw prompt.
Prompt = str | Sequence[Message] | Sequence[int]


# Encoding holds up every thread, and takes about 200 bytes per character. So a longer text is first
# measured in pieces.
_LONG_TEXT = 40_000
_DEEPEST = 100


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        special_tokens: Mapping[str, str],
        context: int,
        tool_template: str | None = None,
    ) -> None:
        """As in transformers, a `tool_template` replaces the other when tools are given."""
        self._tokenizer = tokenizer
        self._template_source, self._tool_source = template, tool_template
        self._special_tokens = special_tokens
        self._context = context
        sources = (template or "") + (tool_template or "")
        self.reasoning = ReasoningStyle.of(sources)
        #: Whether the model is known to reason.
        self.reasons = any(
            marker in sources or tokenizer.id_of(marker) is not None
            for marker in (self.reasoning.start, self.reasoning.end)
        )

    @property
    def call_format(self) -> CallFormat | None:
        """None if the template's spelling is not implemented."""
        return self._with_tools.call_format

    def encode(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        effort: str | None = None,
        continuing: bool = False,
        bare: bool = False,
    ) -> list[int]:
        """The rows of an `ImagePart` get its keys, which are no token ids."""
        if raw:
            check_raw(prompt, system)
            if not prompt:
                raise _empty_prompt()
            if not isinstance(prompt, str):
                return list(cast(Sequence[int], prompt))
            encode = self._tokenizer.encode_continuation if bare else self._tokenizer.encode
            return encode(self._bounded(_checked_text(prompt)))
        messages, images = _messages_of(prompt, system), MarkedImages(prompt)
        traits = self._with_tools if tools else self._without_tools
        if tools and not traits.call_format:
            raise refusal(traits.sample)
        if effort and (level := traits.nearest_effort(effort)):
            variables = {"reasoning_effort": level, **(variables or {})}
        extras = _map_strings([tools, variables or {}], _checked_text)
        # A template may trim the last message, and so shows best itself where that ends.
        end = f"{secrets.token_hex(8)} " if continuing else ""
        if continuing:
            if "tool_calls" in messages[-1]:
                raise PromptError(
                    "The last message has calls, and cannot be continued; add results."
                )
            messages[-1]["content"] += end

        def render(protect: Protect) -> str:
            turns = [_protected(message, protect) for message in messages]
            offered, named = _map_strings(extras, functools.partial(protect, from_visitor=True))
            has_calls = any("tool_calls" in turn for turn in turns)
            form = (self.call_format if offered or has_calls else None) or FALLBACK
            write = retell if form is FALLBACK and not offered else form.write
            if offered and form is FALLBACK:
                turns = with_results_from_user(turns)
            if offered and (form is FALLBACK or not traits.lists_tools):
                turns, offered = with_instruction(turns, describe_tools(offered, form)), []
            turns, offered = fitted(turns, traits, write), fitted_tools(offered, traits)
            turns = images.as_parts(turns)
            text = traits.template.render(
                turns, offered, named, opens_answer=not (continuing or bare)
            )
            text = images.spelled_out(text)
            return self._bounded(_cut_at(end, text) if continuing else text)

        return images.with_keys(self._tokenizer.encode_rendered(render))

    def _bounded(self, text: str) -> str:
        if len(text) > _LONG_TEXT and self._tokenizer.exceeds(text, self._context):
            raise PromptTooLongError(
                f"The prompt has {len(text)} characters, far more than fit a context of "
                f"{self._context} tokens; shorten it."
            )
        return text

    @functools.cached_property
    def _without_tools(self) -> Traits:
        if self._template_source is None:
            raise PromptError(
                "This model has no chat template; use --raw (raw=True) to continue plain text."
            )
        return Traits(ChatTemplate(self._template_source, self._special_tokens))

    @functools.cached_property
    def _with_tools(self) -> Traits:
        if self._tool_source is None:
            return self._without_tools
        return Traits(ChatTemplate(self._tool_source, self._special_tokens))


def check_raw(prompt: Prompt, system: str | None) -> None:
    are_ids = isinstance(prompt, list | tuple) and all(type(t) is int and t >= 0 for t in prompt)
    if system is not None or not (isinstance(prompt, str) or are_ids):
        raise OptionError(
            "A raw prompt is one string or a list of token ids, with no system message or roles; "
            "leave out --raw, or put everything into the prompt."
        )


def _messages_of(prompt: Prompt, system: str | None) -> list[Turn]:
    if isinstance(prompt, str):
        # A blank turn in a chat has its answer, but a blank string is more likely a slip.
        prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise PromptError(
            f"The prompt is of type {type(prompt).__name__}; give a string or a list of messages."
        )
    if not (messages := normalised(prompt)):
        raise _empty_prompt()
    if system is not None:
        if messages[0]["role"] == "system":
            raise OptionError("There are two system messages; give `system` or the message.")
        messages = normalised([{"role": "system", "content": system}]) + messages
    checked: list[Turn] = _map_strings(messages, _checked_text)
    return checked


def _protected(turn: Turn, protect: Protect) -> Turn:
    """A call's arguments are often a visitor's words."""
    is_foreign = turn["role"] in ("user", "tool")
    return {
        key: _map_strings(
            value, functools.partial(protect, from_visitor=is_foreign or key == "tool_calls")
        )
        for key, value in turn.items()
    }


def _cut_at(end: str, text: str) -> str:
    before, found, after = text.rpartition(end.rstrip())
    if not found:
        raise PromptError(
            "This model's chat template leaves out the last message, so it cannot be continued; "
            "leave out continue_final_message."
        )
    return before if after.startswith(" ") else before.rstrip()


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
