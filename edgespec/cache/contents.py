"""Reading the cache folder. It follows no link, and passes over whatever edgespec did not name."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from edgespec.backends.cache import TUNING_FILE, builds_folder, is_usable
from edgespec.backends.select import BACKENDS
from edgespec.bundle.embedding_bundle import EmbeddingManifest, is_embedding_bundle
from edgespec.bundle.manifest import BUNDLE_FILES, MANIFEST_FILE, Manifest, NewerFormatError
from edgespec.bundle.origin import Origin, origin_path, read_origin
from edgespec.bundle.reader import bundle_id
from edgespec.export_cache import export_stamp
from edgespec.storage.cache_lock import is_locked

Kind = Literal["export", "build", "tuning", "training", "leftover"]

_ID = re.compile(r"[0-9a-f]{20}")
_BUILD = re.compile(rf"(weights|{'|'.join(BACKENDS)})-.+")
_TRAINING = re.compile(r"training-(own|[0-9a-f]{12})")
# A Hub id, or a file's name with a digest of its place.
_EXPORT = re.compile(r".+--.+|.+-[0-9a-f]{12}")
_LEFTOVER = re.compile(r"\..+\.(partial|earlier|json\.\d+)|\.selftest-\w+")


@dataclass(frozen=True)
class Part:
    kind: Kind
    path: Path
    bytes: int
    #: Why no run would use it again.
    stale: str | None = None
    #: Whether a process is writing it now.
    is_busy: bool = False


@dataclass
class Entry:
    """All that is cached for one bundle. Without an id, it is what belongs to no known bundle."""

    id: str | None
    origin: Origin | None = None
    parts: list[Part] = field(default_factory=list)
    last_used: float = 0.0

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def stale_bytes(self) -> int:
        return sum(part.bytes for part in self.parts if part.stale)


def read_cache(cache: Path) -> list[Entry]:
    """By model, with those that have no name last."""
    entries: dict[str | None, Entry] = {None: Entry(None)}
    for path in _children(cache / "bundles"):
        is_ours = _EXPORT.fullmatch(path.name) and not _LEFTOVER.fullmatch(path.name)
        if is_ours and files_of("export", path):
            key, (origin, stale) = id_at(path), _examine_export(path)
            entry = entries.setdefault(key, Entry(key, origin))
            entry.parts.append(_part("export", path, stale))
    entries[None].parts += [*_leftovers(cache), *_leftovers(cache / "bundles")]
    for folder in _children(builds_folder(cache=cache)):
        if _ID.fullmatch(key := folder.name):
            entry, origin = entries.setdefault(key, Entry(key)), read_origin(cache, key)
            entry.parts += [*_builds(folder, _is_bundle_gone(entry, origin)), *_leftovers(folder)]
            entry.origin = entry.origin or origin
    for entry in entries.values():
        dated = [part.path for part in entry.parts] + [origin_path(cache, str(entry.id))]
        entry.last_used = max(_status(path)[1] for path in dated)
    found = [entry for entry in entries.values() if entry.parts]
    return sorted(found, key=lambda e: (not e.origin, e.origin and e.origin.model, e.id or "~"))


def _is_bundle_gone(entry: Entry, origin: Origin | None) -> bool:
    """`entry` has only its exports so far. Earlier releases left no origin, so that is unknown."""
    places = {Path(origin.path): id_at(Path(origin.path)) == entry.id} if origin else {}
    places |= {export.path: not export.stale for export in entry.parts}
    return bool(places) and not any(places.values())


def id_at(bundle: Path) -> str | None:
    try:
        return bundle_id((bundle / MANIFEST_FILE).read_bytes())
    except (OSError, ValueError):
        return None


def _examine_export(folder: Path) -> tuple[Origin | None, str | None]:
    """Only by the files' sizes, since their checksums would take minutes."""
    try:
        kind = EmbeddingManifest if is_embedding_bundle(folder) else Manifest
        manifest = kind.from_json((folder / MANIFEST_FILE).read_bytes())
    except NewerFormatError:
        return None, None
    except (OSError, ValueError):
        return None, "damaged"
    origin = Origin(manifest.source.model, manifest.weights, str(folder))
    if any(_status(folder / name)[0] != file.bytes for name, file in manifest.files.items()):
        return origin, "damaged"
    # The first release named a folder's export in another way, which no run looks for now.
    is_found = "--" in folder.name or export_stamp(folder).exists()
    return origin, None if is_found else "from an earlier release"


def _builds(folder: Path, is_bundle_gone: bool) -> Iterator[Part]:
    for path in _children(folder):
        if path.name == TUNING_FILE:
            yield _part("tuning", path)
        elif _TRAINING.fullmatch(path.name):
            # Never stale: it took hours, and serves the bundle wherever that has moved.
            yield _part("training", path)
        elif _BUILD.fullmatch(path.name):
            # A file here is the note of a build that failed.
            is_sound = path.is_file() or is_usable(path)
            stale = None if is_sound else "damaged, or from another release"
            yield _part("build", path, "its bundle is gone" if is_bundle_gone else stale)


def _leftovers(folder: Path) -> Iterator[Part]:
    for path in _children(folder):
        if _LEFTOVER.fullmatch(path.name):
            is_busy = is_locked(path)
            yield _part("leftover", path, None if is_busy else "unfinished", is_busy)


def files_of(kind: Kind, path: Path) -> list[Path]:
    """A user may have saved a file of their own in an export, which is a bundle like any other."""
    if kind == "export":
        return [file for name in sorted(BUNDLE_FILES) if os.path.lexists(file := path / name)]
    below = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    return below if path.is_dir() else [path]


def _part(kind: Kind, path: Path, stale: str | None = None, is_busy: bool = False) -> Part:
    return Part(kind, path, sum(_status(file)[0] for file in files_of(kind, path)), stale, is_busy)


def _children(folder: Path) -> list[Path]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path for path in folder.iterdir() if not path.is_symlink())
    return []


def _status(path: Path) -> tuple[int, float]:
    """The size and the time. Another process may have just removed the file."""
    try:
        status = path.lstat()
    except OSError:
        return 0, 0.0
    return status.st_size, status.st_mtime
