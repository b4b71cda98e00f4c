"""Opening a bundle's encoder. Its build is cached beside the language model's."""

import contextlib
import importlib
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from edgespec.backends.build_files import BuildFiles, DamagedBuildError
from edgespec.backends.builder import Builder, with_fallback
from edgespec.backends.cache import builds_folder, refuse_known_failure
from edgespec.backends.encoders.base import Encoder, EncoderTarget
from edgespec.bundle.encoder.graph import relative_error
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.reader import CheckedFolder
from edgespec.errors import BackendError, InterruptedBuildError
from edgespec.storage.atomic import read_cached_json, replacing_folder, write_cached_json
from edgespec.storage.cache_lock import using_cache

logger = logging.getLogger(__name__)

_DESCRIPTION_FILE = "build.json"
_REMEDY = "set XDG_CACHE_HOME to another folder"
# Imported only when chosen: each needs libraries that the others do not.
_TARGETS = {
    "cpu": ("onnxruntime", "OnnxRuntimeTarget"),
    "cuda": ("cuda", "CudaTarget"),
    "onnxruntime": ("onnxruntime", "OnnxRuntimeTarget"),
    "tensorrt": ("tensorrt", "TensorRtTarget"),
}


def open_encoder(builder: Builder, bundle: CheckedFolder[Any], *, rebuild: bool = False) -> Encoder:
    """Builds first, unless a sound build is cached. If that fails, takes the builder's fallback."""
    stored, builds = StoredEncoder.of(bundle), builds_folder(bundle.id, bundle.cache)

    def attempt(one: Builder) -> Encoder:
        target = encoder_target(one)
        folder = builds / f"{target.target}-encoder"
        encoder = None if rebuild else _open_if_sound(target, stored, folder)
        if encoder or not one.remembers_failures:
            return encoder or _build(target, stored, folder)
        with _remembering_failure(folder, target.key, tries_again=rebuild):
            return _build(target, stored, folder)

    with using_cache(bundle.cache):
        return with_fallback(builder, attempt)


def encoder_target(builder: Builder) -> EncoderTarget:
    module, name = _TARGETS[builder.name]
    imported = importlib.import_module(f"edgespec.backends.encoders.{module}")
    make: Callable[[Builder], EncoderTarget] = getattr(imported, name)
    return make(builder)


def check_encoder(encoder: Encoder, target: EncoderTarget, stored: StoredEncoder) -> None:
    inputs, expected = stored.known_values()
    limit = target.tolerance(stored.graph).at(stored.graph.known.rounding_error)
    error = relative_error(expected, encoder.run_batch(inputs))
    if not error <= limit:
        raise BackendError(
            f"The {encoder.name} build of the encoder does not reproduce the reference values "
            f"stored in the bundle (error {error:.2g}, limit {limit:.2g}), so it is not used; "
            "export the model with --weights fp32, or choose another --backend."
        )


def _open_checked(target: EncoderTarget, stored: StoredEncoder, files: BuildFiles) -> Encoder:
    """At every start, since the check is short, and warms the library up."""
    with contextlib.ExitStack() as on_failure:
        encoder = target.open(stored, files)
        on_failure.callback(encoder.close)
        check_encoder(encoder, target, stored)
        on_failure.pop_all()
    return encoder


def _open_if_sound(target: EncoderTarget, stored: StoredEncoder, folder: Path) -> Encoder | None:
    if not folder.exists():
        return None
    try:
        description = read_cached_json(folder / _DESCRIPTION_FILE)
        changed = [name for name, fact in target.key.items() if description["key"][name] != fact]
        files = BuildFiles.listed(folder, description["checksums"])
    except (KeyError, TypeError, AttributeError):
        changed, files = [], BuildFiles({})
    if changed:
        logger.warning("The encoder's build is stale (its %s changed); rebuilding.", changed[0])
        return None
    try:
        return _open_checked(target, stored, files)
    except (DamagedBuildError, OSError):
        logger.warning("The encoder's build is damaged; rebuilding.")
        return None


@contextlib.contextmanager
def _remembering_failure(folder: Path, key: object, *, tries_again: bool) -> Iterator[None]:
    """A builder that takes minutes to fail must not do so at every start."""
    note = folder.with_name(f"{folder.name}-failure.json")
    if not tries_again:
        refuse_known_failure(note, key)
    try:
        yield
    except BackendError as error:
        if not isinstance(error, InterruptedBuildError):
            write_cached_json(note, {"key": key, "reason": str(error)})
        raise
    note.unlink(missing_ok=True)


def _build(target: EncoderTarget, stored: StoredEncoder, folder: Path) -> Encoder:
    """The build enters the cache only once it has passed its check."""
    start = time.perf_counter()
    with contextlib.ExitStack() as on_failure:
        with replacing_folder(folder, _REMEDY) as staging:
            logger.info("Building the encoder for %s, once.", target.target)
            target.write(stored, staging)
            files = BuildFiles.of(staging)
            encoder = _open_checked(target, stored, files)
            on_failure.callback(encoder.close)
            description = {"key": target.key, "checksums": files.by_name}
            (staging / _DESCRIPTION_FILE).write_text(json.dumps(description))
        on_failure.pop_all()
    logger.info("Built and checked in %.1f s.", time.perf_counter() - start)
    return encoder
