"""Changes to a row's logits before the host samples from it, and log-probabilities."""

import collections
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.decoding.options import GenerationOptions
from edgespec.grammar.constraint import Constraint


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own, before any penalty, bias, grammar or temperature."""

    token_id: int
    logprob: float
    #: The likeliest ids with their log-probabilities, best first.
    top: list[tuple[int, float]]

    @staticmethod
    def of(token: int, logits: NDArray[np.float32], count: int) -> "TokenLogprob":
        peak = float(logits.max())
        total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
        count = min(count, logits.size)
        best = np.argpartition(logits, -count)[-count:].tolist() if count else []
        top = [(t, float(logits[t]) - total) for t in sorted(best, key=lambda t: (-logits[t], t))]
        return TokenLogprob(token, float(logits[token]) - total, top)


class LogitsProcessor:
    """Of one answer. False if it would change nothing."""

    def __init__(self, options: GenerationOptions, constraint: Constraint | None) -> None:
        self._options, self._constraint = options, constraint
        self._penalises = bool(options.presence_penalty or options.frequency_penalty)
        self.uses: collections.Counter[int] = collections.Counter()

    def __bool__(self) -> bool:
        return bool(self._penalises or self._options.logit_bias or self._constraint)

    def add(self, token: int) -> None:
        if self._penalises:
            self.uses[token] += 1
        if self._constraint:
            self._constraint.add(token)

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        options, changed = self._options, logits.copy()
        if options.logit_bias:
            changed[list(options.logit_bias)] += list(options.logit_bias.values())
        if self.uses:
            counts = np.fromiter(self.uses.values(), np.float32)
            penalties = options.presence_penalty + options.frequency_penalty * counts
            changed[list(self.uses)] -= penalties
        if self._constraint:
            changed[~self._constraint.allowed()] = -np.inf
        return changed
