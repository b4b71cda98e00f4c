"""What a format of calls has to provide, and what it can build on."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from edgespec.text.tools import Tool, ToolCall

Schema = Mapping[str, Any]
#: With a `name`, `arguments` and an `id`.
Call = Mapping[str, Any]
#: Whether some JSON text is valid under a part of a tool's schema.
Admits = Callable[[Tool, Schema, str], bool]
#: How values are spelled. Python's outermost object is a call's keyword arguments.
NotationName = Literal["json", "gemma", "python"]

BLANK = " \t\r\n"
#: As a Lark terminal.
ANYTHING = r"/(?s:.*)/"

SAMPLE_NAME, SAMPLE_KEY, SAMPLE_VALUE, SAMPLE_ID = "zqtool", "zqkey", "zqvalue", "zqid56789"
#: As a regular expression.
SAMPLE_ARGUMENTS = rf'\{{\s*"{SAMPLE_KEY}":\s*"{SAMPLE_VALUE}"\s*\}}'


@dataclass(frozen=True)
class Sample:
    """What a template rendered. Each is empty if it rendered nothing of the kind."""

    #: For the sample call, where it would have put an answer's text.
    call: str
    two_calls: str
    #: The prompt with the sample tool, where calls are not rendered and may only be described.
    instructions: str


class Rules(Protocol):
    """A Lark grammar in the making. Methods return what to write into a rule."""

    def name(self, kind: str) -> str:
        """An unused one. It names a terminal if `kind` is in capitals."""

    def add(self, definition: str) -> None: ...

    def define(self, kind: str, body: str, *, lazy: bool = False) -> str:
        """A lazy rule is one lexeme, which ends at its first match and then wins over others."""

    def literal(self, text: str) -> str:
        """Markers in it become the model's own tokens."""

    def value(self, tool: Tool, schema: Schema, notation: NotationName = "json") -> str: ...

    def bare_string(self, tool: Tool, schema: Schema, end: str) -> str:
        """A string without quotes or escapes, and the `end` that closes it."""

    def check(self, tool: Tool) -> None:
        """Refuses what `value` would refuse in the tool's whole schema."""


class CallFormat(ABC):
    #: The first of these in an answer begins its calls. They are written with `markers[0]`.
    markers: tuple[str, ...] = ()
    #: What else gives a call away. Those that are special tokens must show in the text.
    markup: tuple[str, ...] = ()

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str: ...

    @abstractmethod
    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """Of the calls, from behind the first marker."""

    @abstractmethod
    def read(self, text: str, tools: Sequence[Tool], admits: Admits) -> list[ToolCall]:
        """The whole calls in text that followed the grammar, and may be cut short."""

    def is_garbled_by_template(self, arguments: Mapping[str, object]) -> bool:
        """Whether an earlier call must be written by `write`, to be read as it was meant."""
        return False


class UnmarkedFormat(CallFormat):
    """A call is a whole answer, and only its first words tell it from text."""

    @abstractmethod
    def head(self, name: str) -> str:
        """Those words, as a regular expression that Python and llguidance read alike."""

    @abstractmethod
    def may_become_call(self, text: str, tools: Sequence[Tool]) -> bool: ...

    @abstractmethod
    def grammar_behind_head(self, rules: Rules, tool: Tool) -> str: ...


def json_end(text: str, start: int) -> int | None:
    """Where the JSON value at `start` ends, if it is whole."""
    # Numbers stay text, since Python refuses to convert a very long one.
    try:
        return json.JSONDecoder(parse_int=str, parse_float=str).raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def one_of(ways: Sequence[str]) -> str:
    return f"({' | '.join(ways)})"


def without(strings: Sequence[str]) -> str:
    """A terminal for any text that has none of `strings` in it."""
    excluded = (f"~({ANYTHING} {as_json(string)} {ANYTHING})" for string in strings)
    return " & ".join([ANYTHING, *excluded])
