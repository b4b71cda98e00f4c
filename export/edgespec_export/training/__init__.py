"""Training draft heads on a target's hidden states, which the runtime has stored."""

from edgespec_export.training.batches import Data, Example
from edgespec_export.training.loop import Outcome, Run, train_head
from edgespec_export.training.methods import METHODS, head_bytes, taps_for
from edgespec_export.training.team import Team

__all__ = [
    "METHODS",
    "Data",
    "Example",
    "Outcome",
    "Run",
    "Team",
    "head_bytes",
    "taps_for",
    "train_head",
]
