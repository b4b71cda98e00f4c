"""The build cache. A bundle has a folder per backend and device, and one per packing.

A build holds what is quick to write: the plan, the kernels, the engine. It comes first, so that a
builder that fails costs no packing, and backends that share a layout share the packed weights.
"""

import contextlib
import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgespec.backends.base import Backend
from edgespec.backends.build_files import BuildFiles, DamagedBuildError
from edgespec.backends.builder import Builder, code_digest, with_fallback
from edgespec.backends.check import CHECK_CONTEXT, check_build, check_program
from edgespec.backends.mapped_table import MappedTable, without_table, write_table_place
from edgespec.bundle.graph import Graph
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import WEIGHTS_FILE
from edgespec.bundle.origin import note_use
from edgespec.bundle.reader import Bundle
from edgespec.bundle.tensors import WeightFile
from edgespec.device.board import power_mode
from edgespec.device.system_files import system_root
from edgespec.errors import BackendError, InterruptedBuildError
from edgespec.storage.atomic import read_cached_json, replacing_folder, write_cached_json
from edgespec.storage.cache_lock import using_cache
from edgespec.storage.disk import require_disk
from edgespec.storage.paths import cache_home

logger = logging.getLogger(__name__)

TUNING_FILE = "tuning.json"

_DESCRIPTION_FILE = "build.json"
_REMEDY = "set XDG_CACHE_HOME to another folder"
_MISSHAPEN = (KeyError, TypeError, AttributeError)


def builds_folder(bundle_id: str = "", cache: Path | None = None) -> Path:
    return (cache or cache_home()) / "builds" / bundle_id


def open_backend(
    builder: Builder, bundle: Bundle, *, context: int, rebuild: bool = False
) -> Backend:
    """Builds first, unless a sound build is cached. If that fails, takes the builder's fallback."""

    def check(trial: Backend, one: Builder, _: Graph) -> None:
        check_build(trial, one, bundle.manifest)

    source = _Source(
        bundle,
        bundle.manifest.source.model,
        "",
        bundle.read_graph,
        bundle.weights,
        check,
        CHECK_CONTEXT,
    )
    with using_cache(bundle.cache):
        note_use(bundle)
        return with_fallback(builder, lambda one: _Cache(one, source).open(context, rebuild))


def open_program(
    builder: Builder, bundle: Bundle, head: HeadBundle, name: str, *, rebuild: bool = False
) -> Backend:
    """One of a draft head's, whose builds lie with its target's. The caches must be empty."""
    assert builder.sharing
    context = builder.sharing.target.context
    weights = WeightFile(head.path / WEIGHTS_FILE, lender=bundle.weights.path)
    source = _Source(
        bundle,
        f"the draft head's part {name!r}",
        f"-head-{head.id}-{name}",
        lambda: head.graph(name, bundle.read_graph()),
        weights,
        lambda trial, _, graph: check_program(trial, graph, weights),
        context,
    )
    with using_cache(bundle.cache):
        return with_fallback(builder, lambda one: _Cache(one, source).open(context, rebuild))


def is_usable(folder: Path) -> bool:
    """Whether this code wrote a build or packed weights, and all their files are there."""
    try:
        description = read_cached_json(folder / _DESCRIPTION_FILE)
        is_whole = all((folder / name).is_file() for name in description["checksums"])
        return is_whole and bool(description["key"]["code"] == code_digest())
    except (OSError, *_MISSHAPEN):
        return False


def refuse_known_failure(note: Path, key: object) -> None:
    failure = read_cached_json(note)
    if isinstance(failure, dict) and failure.get("key") == key:
        raise BackendError(
            f"{str(failure.get('reason')).rstrip('.')} (this is remembered from an earlier "
            "start; `edgespec build BUNDLE --force`, with any --draft-head, or `service "
            "install` tries again)."
        )


@dataclass(frozen=True)
class _Source:
    """What a build is made from."""

    bundle: Bundle
    #: For the log.
    title: str
    #: Of the names of its folders.
    suffix: str
    read_graph: Callable[[], Graph]
    weights: WeightFile
    check: Callable[[Backend, Builder, Graph], None]
    check_context: int


class _Cache:
    def __init__(self, builder: Builder, source: _Source) -> None:
        builds = builds_folder(source.bundle.id, source.bundle.cache)
        self._builder, self._source = builder.beside(builds), source
        self._build = builds / f"{builder.target}{source.suffix}"
        self._weights = builds / f"{builder.weights_target}{source.suffix}"
        self._failure = builds / f"{self._build.name}-failure.json"
        self._is_stale = False

    def open(self, context: int, rebuild: bool) -> Backend:
        builder = self._builder
        backend = None if rebuild else self._open_if_sound(context)
        if backend is None:
            if not rebuild:
                refuse_known_failure(self._failure, builder.key)
            try:
                backend = self._open(self._make(context, repack=rebuild), context)
            except DamagedBuildError as error:
                raise BackendError(
                    f"The new {builder.name} build is unusable ({error}); check the disk that "
                    f"holds {self._source.bundle.cache}, or choose another --backend."
                ) from error
        conditions = builder.dense_experts, power_mode(system_root()), builder.tuning_label
        label = hashlib.sha256(repr(conditions).encode()).hexdigest()[:8]
        backend.measurements_path = self._build / f"measured-{backend.threads}-threads-{label}.json"
        return backend

    def _open(self, files: BuildFiles, context: int) -> Backend:
        self._builder.forget_pages(self._source.weights)
        table = MappedTable.of(files, self._source.weights.path)
        backend = self._builder.open(files, context)
        backend.table = table
        return backend

    def _open_if_sound(self, context: int) -> Backend | None:
        """An engine that does not load is an error: it is as it was written, and would be again."""
        if not self._build.exists():
            return None
        try:
            if files := self._current_files():
                return self._open(files, context)
            self._is_stale = True
        except (DamagedBuildError, OSError):
            logger.warning("The cached build is damaged; rebuilding.")
        return None

    def _current_files(self) -> BuildFiles | None:
        try:
            description = read_cached_json(self._build / _DESCRIPTION_FILE)
            stored, key = description["key"], self._builder.key
            if changed := [name for name in key if stored.get(name) != key[name]]:
                logger.warning(
                    "The cached build is stale (its %s changed); rebuilding.", changed[0]
                )
                return None
            weights = BuildFiles.listed(self._weights, description["weights"])
            return BuildFiles.listed(self._build, description["checksums"]) | weights
        except _MISSHAPEN as error:
            raise DamagedBuildError(f"{_DESCRIPTION_FILE} is not what was written") from error

    def _make(self, context: int, repack: bool) -> BuildFiles:
        """The build enters the cache only once it has passed its check."""
        builder, source = self._builder, self._source
        start, stored = time.perf_counter(), source.read_graph()
        graph, weight_bytes = without_table(stored, source.weights)
        builder.require_operators(graph)
        builder.require_tools()
        builder.require_memory(graph, weight_bytes, context)
        self._remove_builds_of_other_code()
        try:
            with replacing_folder(self._build, _REMEDY) as staging:
                logger.info("Building %s for %s, once.", source.title, builder.target)
                builder.write(graph, staging)
                write_table_place(stored, staging)
                own, weights = BuildFiles.of(staging), self._packed_weights(graph, repack)
                with contextlib.closing(self._open(own | weights, source.check_context)) as trial:
                    source.check(trial, builder, graph)
                description = {"checksums": own.by_name, "weights": weights.by_name}
                (staging / _DESCRIPTION_FILE).write_text(
                    json.dumps({"key": builder.key} | description)
                )
        except BackendError as error:
            if builder.remembers_failures and not isinstance(error, InterruptedBuildError):
                write_cached_json(self._failure, {"key": builder.key, "reason": str(error)})
                if self._is_stale:
                    shutil.rmtree(self._build, ignore_errors=True)
            raise
        self._failure.unlink(missing_ok=True)
        logger.info("Built and checked in %.1f s.", time.perf_counter() - start)
        return BuildFiles.listed(self._build, own.by_name) | weights

    def _remove_builds_of_other_code(self) -> None:
        """Of every backend. None would be used again, and some are as large as the bundle."""
        for path in self._build.parent.glob(f"[!.]*/{_DESCRIPTION_FILE}"):
            with contextlib.suppress(*_MISSHAPEN):
                if read_cached_json(path)["key"].get("code") != code_digest():
                    shutil.rmtree(path.parent, ignore_errors=True)

    def _packed_weights(self, graph: Graph, repack: bool) -> BuildFiles:
        key = {"code": code_digest()}
        with contextlib.suppress(DamagedBuildError, OSError, *_MISSHAPEN):
            description = read_cached_json(self._weights / _DESCRIPTION_FILE)
            if not repack and description["key"] == key:
                files = BuildFiles.listed(self._weights, description["checksums"])
                files.check()
                return files
        with replacing_folder(self._weights, _REMEDY) as staging:
            require_disk(staging, graph.weight_bytes, _REMEDY)
            self._builder.pack(graph, self._source.weights, staging)
            checksums = BuildFiles.of(staging).by_name
            (staging / _DESCRIPTION_FILE).write_text(
                json.dumps({"key": key, "checksums": checksums})
            )
        return BuildFiles.listed(self._weights, checksums)
