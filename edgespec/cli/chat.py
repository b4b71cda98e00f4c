"""A conversation on the terminal. Earlier turns stay in the KV cache."""

import contextlib
import sys
from collections.abc import Callable

from edgespec.cli.output import emit, note
from edgespec.decoding.results import Result
from edgespec.errors import PromptError
from edgespec.text.prompt import Message, Prompt


def chat(answer: Callable[[Prompt], Result], *, raw: bool) -> None:
    note("Ctrl-C stops an answer, /new starts over, and Ctrl-D leaves.")
    messages: list[Message] = []
    while (line := _read_line()) is not None:
        if line.strip() == "/new":
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                result = answer(line if raw else asked)
            except KeyboardInterrupt:
                emit("")
            except PromptError as error:
                note(str(error))
            else:
                if dropped := result.dropped_messages:
                    note(f"To fit the context, the {dropped} oldest messages were dropped.")
                messages = [*asked[dropped:], {"role": "assistant", "content": result.text}]


def _read_line() -> str | None:
    try:
        if not sys.stdout.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
            return input()
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing)
        return input("> ")
    except UnicodeDecodeError:
        note("That line is not valid in the terminal's encoding; type it again.")
        return ""
    except EOFError:
        note("")
        return None
