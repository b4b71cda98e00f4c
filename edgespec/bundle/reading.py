"""The facts about a draft head that its checkpoint may omit or misstate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """None stands for a fact that the method lacks or, in a user's overrides, that is left open."""

    taps: tuple[int, ...] | None = None
    #: Whether EAGLE-3's children take the state after its last norm.
    norm_output: bool | None = None
    rope_base: float | None = None

    def given(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        facts = [
            self.taps and f"taps {','.join(map(str, self.taps))}",
            self.norm_output is not None and f"norm_output {'on' if self.norm_output else 'off'}",
            self.rope_base and f"RoPE base {self.rope_base:.0f}",
        ]
        return ", ".join(fact for fact in facts if isinstance(fact, str))
