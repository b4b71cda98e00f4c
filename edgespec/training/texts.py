"""The text that heads are trained on: a file of JSON lines, which only grows."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

_HELD_OUT_ONE_IN = 20


@dataclass(frozen=True)
class Text:
    """A prompt and its answer."""

    #: `user`, `dialogue`, or the kind of pattern.
    kind: str
    #: The user's last message.
    asked: str
    tokens: list[int]
    prompt_tokens: int
    held_out: bool
    #: Of the target's time to write it.
    seconds: float = 0.0
    #: Of the attempt that gave it. The next attempt follows from this.
    number: int = -1

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]


def is_held_out(prompt: str) -> bool:
    """By the prompt, so that no other answer to it is trained on."""
    return zlib.crc32(prompt.encode()) % _HELD_OUT_ONE_IN == 0


def read_texts(path: Path) -> list[Text]:
    """Cuts the file at the first line that an interruption left unfinished."""
    texts, sound = [], 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            try:
                text = Text(**json.loads(line))
            except (ValueError, TypeError):
                break
            if not line.endswith(b"\n"):
                break
            texts.append(text)
            sound += len(line)
        file.truncate(sound)
    return texts


def append_texts(path: Path, texts: Iterable[Text]) -> None:
    with path.open("a", encoding="ascii") as file:
        file.writelines(json.dumps(asdict(text), separators=(",", ":")) + "\n" for text in texts)
