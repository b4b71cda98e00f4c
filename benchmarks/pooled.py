"""Figures over several answers."""

from collections.abc import Sequence

from edgespec import Result


def decode_tokens(results: Sequence[Result]) -> float:
    return sum(r.mean_accepted * r.steps for r in results)


def tokens_per_step(results: Sequence[Result]) -> float:
    return decode_tokens(results) / sum(r.steps for r in results)


def decode_speed(results: Sequence[Result]) -> float:
    """All tokens over all time."""
    seconds = sum(decode_tokens([r]) / s for r in results if (s := r.decode_tokens_per_s))
    return decode_tokens(results) / seconds
