"""`edgespec.load` and `edgespec.load_embedder`."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path

from edgespec.backends.base import KV_BLOCK_TOKENS, Backend
from edgespec.backends.cache import builds_folder
from edgespec.backends.select import choose_builder
from edgespec.bundle.embedding_bundle import EmbeddingBundle
from edgespec.bundle.own_head import head_within
from edgespec.device.host import available_memory, require_memory
from edgespec.embeddings.embedder import Embedder, open_embedder
from edgespec.errors import BackendError, BundleError, ResourceError
from edgespec.export_cache import is_exported_on_demand
from edgespec.head_import import add_own_head
from edgespec.load_options import DrafterChoice, LoadOptions, Location, fixed_tree_size, needed_head
from edgespec.model import Model
from edgespec.model_factory import ModelFactory
from edgespec.opening import open_bundle, open_folder, open_model, resolve_threads
from edgespec.storage.atomic import write_cached_json
from edgespec.storage.cache_lock import using_cache
from edgespec.storage.paths import cache_home, user_path

logger = logging.getLogger(__name__)


def load(
    bundle: Location,
    *,
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    drafter: DrafterChoice | None = None,
    tree_size: int | str = "auto",
    drafter_state: Location | None = None,
    datastore: Location | None = None,
    draft_model: Location | None = None,
    draft_head: Location | None = None,
    embedding_bundle: Location | None = None,
    dense_experts: bool = False,
    prefix_cache_mb: int | str = 0,
    max_celsius: float | None = None,
    record: bool = True,
) -> Model:
    """Opens a bundle, and builds it for this device the first time.

    A Hub id or a checkpoint's folder is exported into the cache first. With `record`, each answer
    adds a line to the run records. `dense_experts` computes every expert, as a baseline.
    `prefix_cache_mb` keeps several prompts' keys and values. Decoding slows near `max_celsius`.
    `embedding_bundle` is a second model, for `Model.embed`.
    """
    options = LoadOptions(
        backend=backend,
        threads=threads,
        context=context,
        drafter=drafter,
        tree_size=tree_size,
        drafter_state=drafter_state,
        datastore=datastore,
        draft_model=draft_model,
        draft_head=draft_head or needed_head(bundle, [drafter]),
        embedding_bundle=embedding_bundle,
        dense_experts=dense_experts,
        prefix_cache_mb=prefix_cache_mb,
        max_celsius=max_celsius,
        record=record,
    )
    return load_with(bundle, options)


def load_embedder(
    bundle: Location, *, backend: str = "auto", threads: int | None = None
) -> Embedder:
    """Opens an embedding bundle with no language model. It takes a Hub id or a checkpoint too."""
    builder = choose_builder(backend, resolve_threads(threads))
    with using_cache(cache_home()):
        return open_embedder(builder, open_folder(EmbeddingBundle, bundle, cache_home()))


def load_with(bundle: Location, options: LoadOptions) -> Model:
    """A head that nobody asked for must not keep the model from loading."""
    if not options.wants_own_head:
        return _load(bundle, options)
    with using_cache(options.cache):
        path = _with_own_head(bundle, options)
        if (head := head_within(path)) is None:
            return _load(path, options)
        try:
            return _load(path, dataclasses.replace(options, draft_head=head))
        except (BackendError, BundleError, ResourceError) as error:
            reason = str(error)
        model = _load(path, options)
    logger.warning("Running without the bundle's draft head. %s", reason)
    return model


def _with_own_head(given: Location, options: LoadOptions) -> Path:
    """The bundle's folder. A model that is exported into the cache gets its head here, once."""
    if not is_exported_on_demand(given):
        return user_path(given)
    bundle = open_bundle(given, options.cache)
    stamp = builds_folder(bundle.id, options.cache) / "own-head.json"
    if not (head_within(bundle.path) or stamp.exists()):
        add_own_head(os.fspath(given), bundle, threads=options.threads, report=logger.info)
        write_cached_json(stamp, "tried")
    return bundle.path


def _load(bundle: Location, options: LoadOptions) -> Model:
    with using_cache(options.cache), contextlib.ExitStack() as on_failure:
        factory = open_factory(bundle, options)
        on_failure.callback(factory.close)
        factory.open_images()
        prefix_bytes = _prefix_bytes(options.prefix_cache_mb, factory.target.backend)
        rows = fixed_tree_size(options.tree_size)
        model = factory.model(options.chosen_drafter, rows, prefix_bytes)
        on_failure.pop_all()
    return model


def open_factory(bundle: Location, options: LoadOptions) -> ModelFactory:
    with using_cache(options.cache), contextlib.ExitStack() as on_failure:
        target = open_model(bundle, options)
        on_failure.callback(target.backend.close)
        factory = ModelFactory(target, options)
        on_failure.pop_all()
    return factory


def _prefix_bytes(megabytes: int | str, backend: Backend) -> int:
    if isinstance(megabytes, str):
        one_context = backend.kv_block_bytes() * -(-backend.context // KV_BLOCK_TOKENS)
        # Snapshots of a recurrent state take up to half.
        wanted = (
            2 * max(one_context, 2 * state) if (state := backend.snapshot_bytes()) else one_context
        )
        return min(wanted, available_memory() // 4)
    require_memory(megabytes * 10**6, "Saved prefixes", "lower prefix_cache_mb")
    return megabytes * 10**6
