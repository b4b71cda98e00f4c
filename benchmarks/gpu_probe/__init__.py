"""Checks and times the CUDA kernels on a GPU machine that has no network, within nine minutes."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


class ProbeError(Exception):
    """Its message says all that the user needs."""
