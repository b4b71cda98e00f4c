"""A conversation on the terminal. Earlier turns stay in the KV cache."""

import contextlib
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgespec.cli.output import emit, note
from edgespec.decoding.results import Result
from edgespec.errors import PromptError
from edgespec.images.prompt import with_images
from edgespec.storage.paths import user_path
from edgespec.text.prompt import Message, Prompt


def chat(
    answer: Callable[[Prompt], Result], images: list[bytes], *, raw: bool, takes_images: bool
) -> None:
    """The `images` go with the first question."""
    note("Ctrl-C stops an answer, /new starts over, and Ctrl-D leaves.")
    if takes_images:
        note("/image FILE adds a picture to your next question.")
    messages: list[Message] = []
    while (line := _read_line()) is not None:
        if line.strip() == "/new":
            messages, images = [], []
        elif line.split()[:1] == ["/image"]:
            if not takes_images:
                note("This chat takes no images; they need a vision model, and no --raw.")
                continue
            try:
                images = [*images, read_image(_typed_path(line.strip().removeprefix("/image")))]
            except PromptError as error:
                note(str(error))
        elif line.strip():
            asked: Any = with_images([*messages, {"role": "user", "content": line}], images)
            images = []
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


def read_image(path: Path) -> bytes:
    """Checked at once, so that a mistake need not wait for a model."""
    # Pillow takes time and memory, which a text model should not pay for.
    from edgespec.images.reading import decoded
    from edgespec.images.sources import read_file

    data = read_file(user_path(path))
    with decoded(data, str(path)):
        return data


def _typed_path(text: str) -> Path:
    """A terminal quotes the name of a file that is dropped on it."""
    with contextlib.suppress(ValueError):
        (text,) = shlex.split(text)
    return Path(text.strip())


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
