"""From a bundle, a checkpoint or a Hub id to a model that is ready to answer."""

import hashlib
import importlib.util
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from edgespec.backends.base import Backend
from edgespec.backends.cache import open_backend
from edgespec.backends.select import choose_builder
from edgespec.bundle.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest
from edgespec.bundle.reader import Bundle
from edgespec.decoding.loop import Decoder
from edgespec.decoding.row_costs import row_costs
from edgespec.decoding.tree_size import MeasuredTreeSizer, TreeSizer
from edgespec.device.host import default_threads
from edgespec.drafters.base import Drafter
from edgespec.drafters.plain import NoDrafter
from edgespec.drafters.select import DEFAULT_DRAFTER, drafter_factory
from edgespec.errors import BundleError, ExportError, OptionError, check_integer, first_line
from edgespec.files import cache_home, is_hub_id, user_path
from edgespec.model import Model
from edgespec.text.prompt import PromptEncoder
from edgespec.text.tokenizer import Tokenizer
from edgespec.tree import MAX_TREE_ROWS

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 4096

_EXPORT_PACKAGES = ("torch", "transformers", "safetensors", "huggingface_hub")


def load(
    bundle: str | os.PathLike[str],
    *,
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    drafter: str | Drafter = DEFAULT_DRAFTER,
    tree_size: int | str = "auto",
    dense_experts: bool = False,
    record: bool = True,
) -> Model:
    """Opens a bundle, and builds it for this device the first time.

    A Hub id or a checkpoint's folder is exported into the cache first. With `record`, each answer
    adds a line to the run records. `dense_experts` computes every expert, as a baseline.
    """
    builder = choose_builder(backend, resolve_threads(threads))
    if not isinstance(dense_experts, bool):
        raise OptionError(f"dense_experts is {dense_experts!r}; give True or False.")
    builder.dense_experts = dense_experts
    make_drafter = (lambda _: drafter) if isinstance(drafter, Drafter) else drafter_factory(drafter)
    rows = _fixed_tree_size(tree_size)
    context = check_context(context)

    opened = _open_bundle(bundle)
    manifest = opened.manifest
    context = resolve_context(context, manifest)
    template = opened.read_chat_template()
    tokenizer = _open_tokenizer(opened, template or "")
    encoder = PromptEncoder(tokenizer, template, manifest.special_tokens, context)
    engine = open_backend(builder, opened, context=context)
    chosen = make_drafter(manifest.sizes.vocab_size)
    decoder = Decoder(engine, chosen, _tree_sizer(rows, chosen, engine, manifest))
    return Model(manifest, tokenizer, encoder, decoder, record=record)


def resolve_threads(threads: int | None) -> int:
    return default_threads() if threads is None else check_integer("threads", threads, 1, 256)


def check_context(context: int | None) -> int | None:
    return None if context is None else check_integer("context", context, 2)


def resolve_context(context: int | None, manifest: Manifest) -> int:
    limit = manifest.sizes.max_context
    if context is not None and context > limit:
        raise OptionError(
            f"A context of {context} tokens is more than this model's {limit}; lower --context."
        )
    return min(DEFAULT_CONTEXT, limit) if context is None else context


def export(
    model: str, output: Path, weights: str, progress: Callable[[str, int, int], None]
) -> Manifest:
    """The one way into the exporter, which needs torch and takes seconds to import."""
    if missing := [name for name in _EXPORT_PACKAGES if importlib.util.find_spec(name) is None]:
        raise ExportError(
            f"{model} is not a bundle here, and exporting it needs {missing[0]}; run "
            "`pip install '.[export]'` in edgespec's folder, or copy a bundle from a workstation."
        )
    from edgespec_export import export_bundle

    return export_bundle(model, output, weights, progress)


def _open_bundle(given: str | os.PathLike[str]) -> Bundle:
    name, path = os.fspath(given), user_path(given)
    # If there is a folder `models`, then `models/smol` is a mistyped path and no stranger's model.
    if isinstance(given, str) and is_hub_id(name) and not path.parent.exists():
        label = name.replace("/", "--")
    elif os.access(path / "config.json", os.F_OK) and not (path / MANIFEST_FILE).exists():
        label = f"{path.resolve().name}-{_fingerprint(path)}"
    else:
        return Bundle(path)
    cached = cache_home() / "bundles" / label
    if cached.exists():
        try:
            return Bundle(cached)
        except BundleError:
            logger.warning("The cached export is damaged; exporting again.")
            shutil.rmtree(cached)
    export(name, cached, "int8", _log_stage)
    logger.info("Exported %s to %s.", name, cached)
    return Bundle(cached)


def _fingerprint(folder: Path) -> str:
    """Changes when a checkpoint does."""
    files = [(path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file()]
    facts = [folder.resolve(), *((name, s.st_size, s.st_mtime_ns) for name, s in files)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _log_stage(stage: str, done: int, total: int) -> None:
    if done == 0:
        logger.info("%s ...", stage)


def _open_tokenizer(bundle: Bundle, template: str) -> Tokenizer:
    try:
        return Tokenizer(bundle.read_tokenizer(), bundle.manifest.end_ids, template)
    except Exception as error:  # the library raises no narrower type
        raise bundle.damaged(TOKENIZER_FILE, first_line(error)) from error


def _fixed_tree_size(tree_size: int | str) -> int | None:
    if tree_size == "auto":
        return None
    if isinstance(tree_size, str):
        raise OptionError(
            f"tree_size (--tree-size) is {tree_size!r}; give auto, or 1 to {MAX_TREE_ROWS} rows."
        )
    return check_integer("tree_size", tree_size, 1, MAX_TREE_ROWS)


def _tree_sizer(
    rows: int | None, drafter: Drafter, backend: Backend, manifest: Manifest
) -> TreeSizer:
    if isinstance(drafter, NoDrafter):
        return TreeSizer(1)
    if rows is not None:
        return TreeSizer(rows)
    return MeasuredTreeSizer(row_costs(backend, manifest.known_answer.prompt))
