"""`edgespec.load`."""

import contextlib

from edgespec.backends.base import ATTENTION_SPLIT, Backend
from edgespec.device.host import available_memory, require_memory
from edgespec.device.pacing import check_max_celsius
from edgespec.model import Model
from edgespec.model_factory import (
    DrafterChoice,
    DrafterFiles,
    Location,
    ModelFactory,
    choose_drafter,
    fixed_tree_size,
)
from edgespec.opening import open_model
from edgespec.ranges import check_integer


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
    dense_experts: bool = False,
    prefix_cache_mb: int | str = 0,
    max_celsius: float | None = None,
    record: bool = True,
) -> Model:
    """Opens a bundle, and builds it for this device the first time.

    A Hub id or a checkpoint's folder is exported into the cache first. With `record`, each answer
    adds a line to the run records. `dense_experts` computes every expert, as a baseline.
    `prefix_cache_mb` keeps several prompts' keys and values. Decoding slows near `max_celsius`.
    """
    files = DrafterFiles(drafter_state, datastore, draft_model)
    drafter = choose_drafter(drafter, files, backend)
    files.check([drafter])
    rows = fixed_tree_size(tree_size)
    if prefix_cache_mb != "auto":
        check_integer("prefix_cache_mb", prefix_cache_mb, 0)
    max_celsius = None if max_celsius is None else check_max_celsius(max_celsius)
    target = open_model(bundle, backend, threads, context, dense_experts)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(target.backend.close)
        factory = ModelFactory(target, files)
        on_failure.callback(factory.close)
        model = factory.model(
            drafter,
            rows,
            record=record,
            prefix_bytes=_prefix_bytes(prefix_cache_mb, target.backend),
            max_celsius=max_celsius,
        )
        on_failure.pop_all()
    return model


def _prefix_bytes(megabytes: int | str, backend: Backend) -> int:
    if isinstance(megabytes, str):
        one_context = backend.split_bytes() * -(-backend.context // ATTENTION_SPLIT)
        return min(one_context, available_memory() // 4)
    require_memory(megabytes * 10**6, "Saved prefixes", "lower prefix_cache_mb")
    return megabytes * 10**6
