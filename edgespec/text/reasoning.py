"""How a model marks its reasoning, and how a template is asked for more or less of it."""

from dataclasses import dataclass
from typing import Literal

#: From least to most, as OpenAI names them.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

#: Whether an answer has reasoning: surely not, if it opens it, or from its first token on.
Thinking = Literal["off", "possible", "begun"]


@dataclass(frozen=True)
class ReasoningStyle:
    start: str = "<think>"
    end: str = "</think>"
    #: The tags around the answer that follows.
    answer_tags: tuple[str, str] | None = None
    #: The text that follows `start`, and belongs to it.
    label: str = ""
    #: Markup that the model may repeat within its answer, where it means nothing.
    strays: tuple[str, ...] = ()

    @staticmethod
    def of(template: str) -> "ReasoningStyle":
        if "[THINK]" in template:  # Mistral
            return ReasoningStyle("[THINK]", "[/THINK]")
        if "<|channel>" in template:  # Gemma 4
            start, end, label = "<|channel>", "<channel|>", "thought\n"
            return ReasoningStyle(start, end, label=label, strays=(start + label + end, end))
        if "<response>" in template and "</response>" in template:  # Granite 3.3
            return ReasoningStyle(answer_tags=("<response>", "</response>"))
        return ReasoningStyle()


def switches(*, thinks: bool) -> dict[str, object]:
    """As the templates of Qwen and Gemma, and of Granite name it."""
    return {"enable_thinking": thinks, "thinking": thinks}
