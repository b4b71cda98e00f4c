"""The way to the exporter's side of training. Importing this imports torch."""

from edgespec_export.training import (
    Data,
    Example,
    Outcome,
    Run,
    Team,
    head_bytes,
    taps_for,
    train_head,
)

__all__ = ["Data", "Example", "Outcome", "Run", "Team", "head_bytes", "taps_for", "train_head"]
