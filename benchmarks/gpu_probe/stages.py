"""The stages in order, and what each is told."""

from dataclasses import dataclass
from pathlib import Path

#: Of the whole run. What the stages do not share is for ending them and for cleaning up.
SECONDS = 540
STAGES_SHARE = 520 / SECONDS


@dataclass(frozen=True)
class Stage:
    name: str
    #: Its weight in sharing the time that is left, and its seconds if all take theirs in full.
    seconds: float
    #: The module whose `run` takes a Session.
    module: str

    @property
    def allowance(self) -> float:
        """Nothing runs without the build, so it may overrun at the others' cost."""
        return self.seconds * (2 if self.name == "build" else 1)


STAGES = [
    Stage(name, seconds, f"{__package__}.{name}")
    for name, seconds in {
        "build": 70,
        "instructions": 20,
        "correctness": 90,
        "limits": 20,
        "speed": 80,
        "rival": 40,
        "as_orin": 40,
        "tuner": 50,
        "tools": 50,
        "families": 60,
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
