"""The build cache: one folder per bundle, backend and device."""

import contextlib
import json
import logging
import time
from pathlib import Path

from edgespec.backends.base import Backend
from edgespec.backends.build_files import BuildFiles, DamagedBuildError
from edgespec.backends.builder import Builder
from edgespec.backends.check import CHECK_CONTEXT, check_build
from edgespec.bundle.manifest import WEIGHTS_FILE
from edgespec.bundle.reader import Bundle
from edgespec.errors import BackendError
from edgespec.files import cache_home, read_cached_json, replacing_folder, require_disk

logger = logging.getLogger(__name__)

_DESCRIPTION_FILE = "build.json"
_REMEDY = "set XDG_CACHE_HOME to another folder"


def open_backend(
    builder: Builder, bundle: Bundle, *, context: int, rebuild: bool = False
) -> Backend:
    """Builds first, unless a sound build is cached."""
    folder = cache_home() / "builds" / bundle.id / builder.target
    backend = None if rebuild else _open_if_sound(builder, folder, context)
    if backend is None:
        try:
            backend = builder.open(_build(builder, bundle, folder, context), context)
        except DamagedBuildError as error:
            raise BackendError(
                f"The new {builder.name} build is unusable ({error}); check the disk that holds "
                f"{cache_home()}, or choose another --backend."
            ) from error
    dense = "-dense" * builder.dense_experts
    backend.measurements_path = folder / f"measured-{backend.threads}-threads{dense}.json"
    return backend


def _open_if_sound(builder: Builder, folder: Path, context: int) -> Backend | None:
    if not folder.exists():
        return None
    try:
        description = read_cached_json(folder / _DESCRIPTION_FILE)
        stored, key = description["key"], builder.key
        changed = [name for name in key if stored.get(name) != key[name]]
        if not changed:
            return builder.open(BuildFiles(folder, description["checksums"]), context)
        logger.warning("The cached build is stale (its %s changed); rebuilding.", changed[0])
    except (DamagedBuildError, OSError, KeyError, TypeError, AttributeError):
        logger.warning("The cached build is damaged; rebuilding.")
    return None


def _build(builder: Builder, bundle: Bundle, folder: Path, context: int) -> BuildFiles:
    """The build enters the cache only once it has passed its check."""
    start, manifest, graph = time.perf_counter(), bundle.manifest, bundle.read_graph()
    weight_bytes = manifest.files[WEIGHTS_FILE].bytes
    builder.require_memory(graph, weight_bytes, context)
    with replacing_folder(folder, _REMEDY) as staging:
        require_disk(staging, weight_bytes, _REMEDY)
        logger.info("Building for %s, once.", builder.target)
        builder.write(graph, bundle.weights, staging)
        files = BuildFiles.of(staging)
        with contextlib.closing(builder.open(files, CHECK_CONTEXT)) as trial:
            check_build(trial, builder, manifest)
        description = {"key": builder.key, "checksums": files.checksums}
        (staging / _DESCRIPTION_FILE).write_text(json.dumps(description))
    logger.info("Built and checked in %.1f s.", time.perf_counter() - start)
    return BuildFiles(folder, files.checksums)
