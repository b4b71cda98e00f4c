"""Models that are exported at their first use, and again when they change."""

import functools
import glob
import hashlib
import importlib.util
import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from edgespec.backends.cache import builds_folder
from edgespec.bundle.embedding_bundle import EmbeddingBundle, EmbeddingManifest, is_embedding_bundle
from edgespec.bundle.manifest import MANIFEST_FILE, Manifest
from edgespec.bundle.outline import Outline
from edgespec.bundle.reader import Bundle
from edgespec.errors import BundleError, ExportError
from edgespec.priming.study import DEFAULT_SECONDS, write_prior
from edgespec.storage.atomic import read_cached_json, write_cached_json
from edgespec.storage.hub_names import hub_name
from edgespec.storage.paths import user_path

logger = logging.getLogger(__name__)

_EXPORT_PACKAGES = ("torch", "transformers", "safetensors", "huggingface_hub", "gguf")
_CONFIGS = ("config.json", "adapter_config.json")

Kind = TypeVar("Kind", Bundle, EmbeddingBundle)


def export(
    model: str,
    output: Path,
    weights: str | None,
    progress: Callable[[str, int, int], None],
    drop_unsupported: bool = False,
    prior_seconds: float = DEFAULT_SECONDS,
    **options: Any,
) -> Manifest:
    require_exporter(model)
    from edgespec_export import export_bundle

    add_prior = functools.partial(write_prior, seconds=prior_seconds, progress=progress)
    return export_bundle(model, output, weights, progress, drop_unsupported, add_prior, **options)


def is_embedding_model(model: str, revision: str | None) -> bool:
    require_exporter(model)
    import edgespec_export

    return edgespec_export.is_embedding_model(model, revision)


def export_embeddings(model: str, output: Path, **options: Any) -> EmbeddingManifest:
    require_exporter(model)
    from edgespec_export import export_embedding_bundle

    return export_embedding_bundle(model, output, **options)


def outline(model: str, weights: str | None, **options: Any) -> Outline:
    require_exporter(model)
    from edgespec_export import outline_bundle

    return outline_bundle(model, weights, **options)


def require_exporter(model: str) -> None:
    """It is imported only here and only on demand, since it needs torch and takes seconds."""
    if missing := _missing_packages():
        raise ExportError(
            f"{model} is not a bundle here, and exporting it needs {missing[0]}; run "
            "`pip install '.[export]'` in edgespec's folder, or copy a bundle from a workstation."
        )


def export_of_repository(name: str, cache: Path, kind: type[Kind]) -> Kind:
    return _cached(name, re.sub("[/:]", "--", name), _current_revision(name), cache, kind)


def is_repository(name: str) -> bool:
    """If there is a folder `models`, then `models/smol` is a mistyped path and no one's model."""
    return hub_name(name) is not None and not Path(Path(name).parts[0]).exists()


def is_exportable(path: Path) -> bool:
    """Whether it is a checkpoint, an adapter or a GGUF file."""
    if os.path.isfile(path):  # noqa: PTH113
        with path.open("rb") as file:
            return path.suffix == ".gguf" or file.read(4) == b"GGUF"
    has_config = any(os.access(path / name, os.F_OK) for name in _CONFIGS)
    return has_config and not (path / MANIFEST_FILE).exists()


def is_exported_on_demand(given: str | os.PathLike[str]) -> bool:
    return (isinstance(given, str) and is_repository(given)) or is_exportable(user_path(given))


def export_of_path(path: Path, cache: Path, kind: type[Kind]) -> Kind:
    files = _files_of(path)
    # An adapter's base may be trained on, too.
    settings = read_cached_json(path / "adapter_config.json")
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if base and isinstance(base, str):
        files += _files_of(user_path(base))
    stats = [(file.name, file.stat()) for file in files if file.is_file()]
    version = _digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])
    label = f"{path.resolve().name}-{_digest(path.resolve())}"
    return _cached(str(path), label, version, cache, kind)


def _files_of(path: Path) -> list[Path]:
    if not path.is_file():
        # Those of sentence-transformers, such as 1_Pooling.
        modules = sorted(path.glob("[0-9]_*/*"))
        return [
            *sorted(path.glob("*")),
            *sorted(path.glob("additional_chat_templates/*")),
            *modules,
        ]
    parts = re.sub(r"-\d{5}-of-(?=\d{5}\.gguf$)", "-*-of-", glob.escape(path.name))
    return [*sorted(path.parent.glob(parts)), path.with_name("tokenizer.json")]


def export_stamp(folder: Path) -> Path:
    """Of the file that says which version of the model was exported."""
    return folder.with_name(f"{folder.name}.json")


def _cached(model: str, label: str, version: str | None, cache: Path, kind: type[Kind]) -> Kind:
    """Without a `version`, any export will do."""
    folder, earlier = cache / "bundles" / label, None
    stamp = export_stamp(folder)
    if folder.exists():
        try:
            stored = EmbeddingBundle if is_embedding_bundle(folder) else Bundle
            earlier = stored(folder, cache=cache)
        except BundleError:
            logger.warning("The cached export is damaged; exporting again.")
            shutil.rmtree(folder)
        else:
            if version in (None, read_cached_json(stamp)):
                return earlier if isinstance(earlier, kind) else kind(folder, cache=cache)
            logger.warning("%s has changed; exporting it again.", model)
    manifest = (
        export_embeddings(model, folder, progress=_log_stage)
        if kind is EmbeddingBundle
        else export(model, folder, None, _log_stage, report=logger.info)
    )
    write_cached_json(stamp, manifest.source.revision or version)
    logger.info("Exported %s to %s.", model, folder)
    bundle = kind(folder, cache=cache)
    if earlier and earlier.id != bundle.id:
        shutil.rmtree(builds_folder(earlier.id, cache), ignore_errors=True)
    return bundle


def _current_revision(name: str) -> str | None:
    """As transformers finds it. None if that cannot be known, or could not be exported."""
    if _missing_packages():
        return None
    import huggingface_hub

    parsed = hub_name(name)
    assert parsed
    try:
        if parsed.is_gguf:
            return str(huggingface_hub.model_info(parsed.repository, timeout=10).sha)
        # Without a network, the client waits long for a file that it does not have.
        cached = (
            c for c in _CONFIGS if type(huggingface_hub.try_to_load_from_cache(name, c)) is str
        )
        return Path(huggingface_hub.hf_hub_download(name, next(cached, _CONFIGS[0]))).parent.name
    except Exception:  # the client passes on those of its HTTP library too
        return None


def _missing_packages() -> list[str]:
    return [name for name in _EXPORT_PACKAGES if importlib.util.find_spec(name) is None]


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _log_stage(stage: str, done: int, total: int) -> None:
    if done == 0:
        logger.info("%s ...", stage)
