"""The stages in order, and what each is told."""

from dataclasses import dataclass
from pathlib import Path

#: Of the whole run. What the stages do not share is for ending them and for cleaning up.
SECONDS = 540
STAGES_SHARE = 520 / SECONDS


@dataclass(frozen=True)
class Stage:
    name: str
    #: Of a whole run. It also gets what earlier stages did not use.
    seconds: float
    #: The module whose `run` takes a Session.
    module: str


STAGES = [
    Stage(name, seconds, f"{__package__}.{name}")
    for name, seconds in {
        "build": 70,
        "instructions": 20,
        "correctness": 90,
        "limits": 20,
        "speed": 100,
        "rival": 50,
        "as_orin": 50,
        "tuner": 60,
        "tools": 60,
    }.items()
]


@dataclass(frozen=True)
class Settings:
    """They reach a child as JSON."""

    work: str
    #: None if edgespec is installed already.
    wheels: str | None
    is_rehearsal: bool

    @property
    def site(self) -> Path:
        """Where edgespec is installed. It is on every stage's path."""
        return Path(self.work, "site")
