"""Where edgespec keeps things, and the paths that users give."""

import os
import re
from pathlib import Path


def cache_home() -> Path:
    return _xdg_home("XDG_CACHE_HOME", ".cache")


def state_home() -> Path:
    return _xdg_home("XDG_STATE_HOME", ".local/state")


def _xdg_home(variable: str, default: str) -> Path:
    home = Path(os.environ.get(variable, ""))
    return (home if home.is_absolute() else Path.home() / default) / "edgespec"


def user_path(given: str | os.PathLike[str]) -> Path:
    """Path.expanduser() would raise for a user who does not exist."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None and not Path(name).exists()
