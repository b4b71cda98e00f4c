"""The build cache: one folder per bundle, backend and device."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from edgespec.files import cache_home, read_cached_json, replacing_folder, require_disk

logger = logging.getLogger(__name__)

_DESCRIPTION_FILE = "build.json"
_REMEDY = "set XDG_CACHE_HOME to another folder"

T = TypeVar("T")


class DamagedBuildError(Exception):
    """A cached build is not what was written."""


@dataclass(frozen=True)
class BuildSlot:
    """`key` holds all that the build depends on, apart from the bundle."""

    bundle_id: str
    target: str
    key: dict[str, str]

    @property
    def folder(self) -> Path:
        return cache_home() / "builds" / self.bundle_id / self.target

    def open_if_sound(self, open_build: Callable[[Path, Any], T]) -> T | None:
        """Calls `open_build` with the folder and the details that were given to `describe`."""
        if not self.folder.exists():
            return None
        try:
            description = read_cached_json(self.folder / _DESCRIPTION_FILE)
            changed = [name for name in self.key if description["key"].get(name) != self.key[name]]
            if not changed:
                return open_build(self.folder, description["details"])
            logger.warning("The cached build is stale (its %s changed); rebuilding.", changed[0])
        except (DamagedBuildError, OSError, KeyError, TypeError, AttributeError):
            logger.warning("The cached build is damaged; rebuilding.")
        return None

    @contextlib.contextmanager
    def writing(self, disk_bytes: int) -> Iterator[Path]:
        """Yields a folder that enters the cache only if the block succeeds."""
        start = time.perf_counter()
        with replacing_folder(self.folder, _REMEDY) as staging:
            require_disk(staging, disk_bytes, _REMEDY)
            logger.info("Building for %s, once.", self.target)
            yield staging
        logger.info("Built and checked in %.1f s.", time.perf_counter() - start)

    def describe(self, staging: Path, details: object) -> None:
        (staging / _DESCRIPTION_FILE).write_text(json.dumps({"key": self.key, "details": details}))
