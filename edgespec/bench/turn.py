"""What is measured of one answer."""

from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST_PERIOD, _LEAST_REPEATS, _SHORTEST_LOOP = 64, 3, 24


@dataclass(frozen=True)
class Turn:
    text: str
    #: With the end-of-text token, if there was one.
    new_tokens: int
    #: With the prefill.
    wall_time: float
    ttft_s: float
    #: The tokens that each pass added, the prefill's one first. Empty for another server.
    accept_lengths: list[int]
    #: The length of the text when it is tokenised again, less one: the protocol's baseline count.
    recounted_tokens: int
    loops: bool
    peak_memory_bytes: int | None = None
    #: From which a drafter can learn again, after an interruption.
    token_ids: list[int] | None = None
    #: Those that came at `ttft_s`. Another server may send several together.
    first_tokens: int = 1
    #: Means over `wall_time`, where there are sensors.
    watts: float | None = None
    throttled: bool | None = None


def ends_in_a_loop(tokens: Sequence[int]) -> bool:
    """Whether the last tokens are one passage, three times or more, and at least 24 tokens."""
    for period in range(1, _LONGEST_PERIOD + 1):
        tail = tokens[-max(_LEAST_REPEATS * period, _SHORTEST_LOOP) :]
        if (
            len(tail) >= max(_LEAST_REPEATS * period, _SHORTEST_LOOP)
            and tail[period:] == tail[:-period]
        ):
            return True
    return False
