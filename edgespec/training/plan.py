"""How a training spends its time, and how much text it may come to."""

from dataclasses import dataclass

from edgespec.backends.base import Backend
from edgespec.decoding.row_costs import time_step
from edgespec.tree import Tree

#: For the command's help, which must not wait for torch.
METHODS = ("eagle3", "eagle", "medusa", "kangaroo", "cats")
DEFAULT_MINUTES = 60.0

# By whether torch has a GPU. There, an epoch takes far less time than writing its text.
_WRITING = {False: 0.35, True: 0.75}
_READING = {False: 0.25, True: 0.1}
_MEASURING, _LONGEST_MEASURING_S = 0.05, 30.0
# If loading took most of a short budget.
_LEAST_TRAINING = 0.1
# A drafter about doubles the tokens of a step, and prompts and dialogues add as many again, twice.
_TOKENS_PER_STEP = 6
_TIMED_STEPS = 5


@dataclass(frozen=True)
class Budget:
    """All in seconds."""

    total: float
    on_gpu: bool

    @property
    def writing(self) -> float:
        """What earlier runs spent on the same text counts."""
        return self.total * _WRITING[self.on_gpu]

    @property
    def reading(self) -> float:
        """At most, for the hidden states."""
        return self.total * _READING[self.on_gpu]

    @property
    def measuring(self) -> float:
        return min(self.total * _MEASURING, _LONGEST_MEASURING_S)

    def training(self, spent: float) -> float:
        return max(self.total - spent - self.measuring, self.total * _LEAST_TRAINING)


def expected_tokens(backend: Backend, seconds: float) -> int:
    """That writing adds to the data set in this time. Leaves the KV cache empty."""
    backend.rewind(0)
    times = [time_step(backend, Tree.chain([0])) for _ in range(_TIMED_STEPS)]
    return int(_TOKENS_PER_STEP * seconds / min(times))
