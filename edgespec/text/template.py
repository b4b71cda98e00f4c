"""Chat templates, rendered in a sandbox with the helpers that Hugging Face's templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgespec.errors import OptionError, PromptError, first_line

_SAMPLE = {"role": "user", "content": "zqquestion"}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
        self._own_names = {"messages", "tools", "add_generation_prompt", *helpers, *special_tokens}
        try:
            self._template = environment.from_string(source, globals={**helpers, **special_tokens})
        except jinja2.TemplateError as error:
            raise PromptError(
                f"This model's chat template is broken ({first_line(error)}); use --raw (raw=True)."
            ) from error
        # Those of some vision models fail on a string, or silently leave it out.
        self._wants_parts = not self._shows(_SAMPLE) and self._shows(_as_parts(_SAMPLE))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        *,
        opens_answer: bool = True,
    ) -> str:
        """The conversation; with `opens_answer`, up to where the assistant's next one starts."""
        if taken := sorted(self._own_names & variables.keys()):
            raise OptionError(f"chat_template_kwargs cannot set {taken[0]}; leave it out.")
        if self._wants_parts:
            messages = list(map(_as_parts, messages))
        own = {"messages": messages, "tools": tools or None, "add_generation_prompt": opens_answer}
        try:
            return self._template.render({"documents": None, **variables, **own})
        except Exception as error:  # a template is a program, and may fail in any way
            raise PromptError(
                f"This model's chat template refused the messages ({first_line(error)}); "
                "change them, or use --raw (raw=True)."
            ) from error

    def _shows(self, message: Mapping[str, Any]) -> bool:
        try:
            return _SAMPLE["content"] in self._template.render(messages=[message])
        except Exception:  # a template is a program
            return False


def _as_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(content := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks answers for training. Here it is only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
