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

    @staticmethod
    def of(template: str) -> "ReasoningStyle":
        if "[THINK]" in template:  # Mistral
            return ReasoningStyle("[THINK]", "[/THINK]")
        if "<response>" in template and "</response>" in template:  # Granite 3.3
            return ReasoningStyle(answer_tags=("<response>", "</response>"))
        return ReasoningStyle()


def switches(*, thinks: bool) -> dict[str, object]:
    """As the templates of Qwen and of Granite name it."""
    return {"enable_thinking": thinks, "thinking": thinks}
