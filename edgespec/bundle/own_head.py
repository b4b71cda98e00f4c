"""The draft head that lies within a bundle's folder, and is used unless another is named."""

import os
from pathlib import Path

from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.storage.atomic import read_cached_json
from edgespec.storage.paths import user_path

HEAD_FOLDER = "draft-head"
#: As `draft_head`: not even the bundle's own.
NO_HEAD = "none"


def head_within(folder: Path) -> Path | None:
    return folder / HEAD_FOLDER if os.path.isdir(folder / HEAD_FOLDER) else None  # noqa: PTH112


def chosen_head(given: Path | None, bundle: str | os.PathLike[str]) -> Path | None:
    if given is None:
        return head_within(user_path(bundle))
    return None if str(given) == NO_HEAD else given


def came_with_model(head: Path) -> bool:
    """Whether export makes it again from the model's own checkpoint."""
    manifest = read_cached_json(head / MANIFEST_FILE)
    design = manifest.get("design") if isinstance(manifest, dict) else None
    return isinstance(design, dict) and design.get("method") == "mtp"
