"""Where edgespec keeps things, and the paths that users give."""

import os
from pathlib import Path

import platformdirs


def cache_home() -> Path:
    return platformdirs.user_cache_path("edgespec")


def state_home() -> Path:
    return platformdirs.user_state_path("edgespec")


def user_path(given: str | os.PathLike[str]) -> Path:
    """Path.expanduser() would raise for a user who does not exist."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
