"""What one turn of the model may hold. Its grammar and its parser both follow this."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from edgespec.text.formats.base import CallFormat
from edgespec.text.reasoning import ReasoningStyle, Thinking
from edgespec.text.structure import Structure
from edgespec.text.tools import Tool


@dataclass(frozen=True)
class Layout:
    thinking: Thinking = "off"
    style: ReasoningStyle = field(default_factory=ReasoningStyle)
    #: Of an answer that is not a call.
    schema: Structure | None = None
    #: With a format but no tools, no call may be written.
    form: CallFormat | None = None
    #: Those that may be called.
    tools: Sequence[Tool] = ()
    #: The names that the model knows of, when none may be called.
    barred: Sequence[str] = ()
    must_call: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        return self.schema is not None or self.form is not None
