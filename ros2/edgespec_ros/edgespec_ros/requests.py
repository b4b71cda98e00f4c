"""A goal or a question, as the body of a chat request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec_ros.client import Json
from edgespec_ros.errors import NodeError
from edgespec_ros.parameters import Parameters


@dataclass(frozen=True)
class Request:
    """The fields of Generate's goal."""

    prompt: str
    system_prompt: str = ""
    history: Sequence[tuple[str, str]] = ()
    priority: int = 0
    schema: str = ""
    max_tokens: int = 0
    temperature: float = -1.0

    def body(self, defaults: Parameters, image_url: str | None) -> Json:
        temperature = defaults.temperature if self.temperature < 0 else self.temperature
        body: Json = {
            "messages": self._messages(defaults, image_url),
            "priority": self.priority,
            "truncation": "auto",
            "max_tokens": self.max_tokens or defaults.max_tokens or None,
            "temperature": None if temperature < 0 else temperature,
            "reasoning_effort": defaults.reasoning_effort or None,
        }
        if self.schema:
            wrapped = {"name": "answer", "schema": _parsed(self.schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": wrapped}
        return body

    def _messages(self, defaults: Parameters, image_url: str | None) -> list[Json]:
        if not self.prompt.strip():
            raise NodeError("The prompt is empty; give one.")
        for role, _ in self.history:
            if role not in ("user", "assistant"):
                raise NodeError(f"A turn's role is {role[:40]!r}; give user or assistant.")
        content: str | list[Json] = self.prompt
        if image_url:
            image = {"url": image_url, "detail": defaults.image_detail}
            content = [
                {"type": "image_url", "image_url": image},
                {"type": "text", "text": self.prompt},
            ]
        system = self.system_prompt or defaults.system_prompt
        turns = [*[("system", system)] * bool(system), *self.history, ("user", content)]
        return [{"role": role, "content": said} for role, said in turns]


def _parsed(schema: str) -> object:
    try:
        return json.loads(schema.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise NodeError(f"The schema is not JSON ({error}); correct it.") from error
