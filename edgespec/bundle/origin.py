"""What the cache remembers of a bundle, since its builds know it only by its id."""

import contextlib
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle.embedding_bundle import EmbeddingBundle
from edgespec.bundle.reader import Bundle
from edgespec.storage.atomic import read_cached_json, write_cached_json
from edgespec.typed_json import as_type


@dataclass(frozen=True)
class Origin:
    model: str
    weights: str
    #: Where the bundle was at its last use. The file's own time says when that was.
    path: str


def origin_path(cache: Path, bundle_id: str) -> Path:
    return cache / "origins" / f"{bundle_id}.json"


def read_origin(cache: Path, bundle_id: str) -> Origin | None:
    try:
        origin: Origin = as_type(Origin, read_cached_json(origin_path(cache, bundle_id)))
    except ValueError:
        return None
    return origin


def note_use(bundle: Bundle | EmbeddingBundle) -> None:
    manifest, path = bundle.manifest, origin_path(bundle.cache, bundle.id)
    origin = Origin(manifest.source.model, manifest.weights, str(bundle.path.absolute()))
    if read_origin(bundle.cache, bundle.id) != origin:
        write_cached_json(path, dataclasses.asdict(origin))
    with contextlib.suppress(OSError):
        os.utime(path)
