"""How a token is chosen from logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import SamplingDefaults
from edgespec.tree import Tree


@dataclass(frozen=True)
class Sampling(SamplingDefaults):
    """Applied in this order: repetition penalty, temperature, top-k, top-p, min-p."""

    seed: int = 0


@dataclass(frozen=True)
class Rule:
    """All that decides a step's tokens, for a backend that chooses them on its device."""

    sampling: Sampling
    #: Of the token that follows the root.
    position: int = 0
    #: The distinct ids of the history, under a repetition penalty.
    penalised: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    #: How often the answer has used each token, under those two.
    uses: Mapping[int, int] = field(default_factory=dict)
    #: For each row of a tree, a bit per token that may follow it; None where no path goes on.
    masks: Callable[[Tree], Sequence[NDArray[np.uint8] | None]] | None = None
    #: Whether the caller will ask for the step's logits.
    reads_logits: bool = False

    @property
    def is_adjusted(self) -> bool:
        has_penalty = self.presence_penalty or self.frequency_penalty
        return bool(has_penalty or self.logit_bias or self.sampling.repetition_penalty != 1)

    @property
    def needs_only_the_best(self) -> bool:
        """Of each row's logits."""
        return not (
            self.sampling.temperature or self.is_adjusted or self.masks or self.reads_logits
        )


GREEDY = Rule(Sampling())
