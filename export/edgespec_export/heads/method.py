"""What a drafting method must say about itself. docs/draft-heads.md has the layouts."""

from collections.abc import Callable
from dataclasses import dataclass

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.heads.checkpoint import HeadCheckpoint


@dataclass(frozen=True)
class Statement:
    """What a checkpoint says of itself."""

    #: Such as "EAGLE-3 (SpecForge)".
    layout: str
    #: Without the base of RoPE, which all methods state in the same way.
    reading: Reading
    #: What its taps may be instead. None if the method leaves no choice.
    other_taps: tuple[tuple[int, ...], ...] | None = None
    has_rope: bool = True
    #: Whether the target's layers run up to each tap in turn.
    exits_early: bool = False

    def are_possible(self, taps: tuple[int, ...], layers: int) -> bool:
        if self.exits_early:
            return list(taps) == sorted(set(taps)) and taps[0] > 0 and taps[-1] < layers
        return len(taps) <= layers + 1 and all(0 <= tap <= layers for tap in taps)

    def tap_rule(self, layers: int) -> str:
        count = len(self.reading.taps or ())
        kind = "rising numbers" if self.exits_early else "numbers"
        numbers = "one number" if count == 1 else f"{count} {kind}"
        return f"{numbers} from {f'1 to {layers - 1}' if self.exits_early else f'0 to {layers}'}"


@dataclass(frozen=True)
class Method:
    name: str
    #: By its tensors. No checkpoint is recognised by two methods.
    recognises: Callable[[HeadCheckpoint], bool]
    #: The width of the target that it was made for.
    target_width: Callable[[HeadCheckpoint], int]
    read: Callable[[HeadCheckpoint, Target], Statement]
    build: Callable[[HeadBuilder, Reading], Design]


def off_by_one(taps: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Trainers disagree on whether a layer's id means its input or its output."""
    return tuple(tuple(tap + step for tap in taps) for step in (-1, 1))


def stated_width(checkpoint: HeadCheckpoint) -> int:
    settings = checkpoint.settings
    return settings.count("target_hidden_size", settings.count("hidden_size"))
