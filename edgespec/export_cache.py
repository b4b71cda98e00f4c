"""Checkpoints and Hub ids that are exported at their first use, and again when they change."""

import functools
import hashlib
import importlib.util
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from edgespec.backends.cache import builds_folder
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.reader import Bundle
from edgespec.errors import BundleError, ExportError
from edgespec.priming.study import DEFAULT_SECONDS, write_prior
from edgespec.storage.atomic import read_cached_json, write_cached_json

logger = logging.getLogger(__name__)

_EXPORT_PACKAGES = ("torch", "transformers", "safetensors", "huggingface_hub")


def export(
    model: str,
    output: Path,
    weights: str,
    progress: Callable[[str, int, int], None],
    drop_unsupported: bool = False,
    prior_seconds: float = DEFAULT_SECONDS,
) -> Manifest:
    """The one way into the exporter, which needs torch and takes seconds to import."""
    if missing := _missing_packages():
        raise ExportError(
            f"{model} is not a bundle here, and exporting it needs {missing[0]}; run "
            "`pip install '.[export]'` in edgespec's folder, or copy a bundle from a workstation."
        )
    from edgespec_export import export_bundle

    add_prior = functools.partial(write_prior, seconds=prior_seconds, progress=progress)
    return export_bundle(model, output, weights, progress, drop_unsupported, add_prior)


def export_of_repository(name: str, cache: Path) -> Bundle:
    return _cached(name, name.replace("/", "--"), _current_revision(name), cache)


def export_of_folder(folder: Path, cache: Path) -> Bundle:
    files = [(path, path.stat()) for path in sorted(folder.glob("*")) if path.is_file()]
    files += [(path, path.stat()) for path in sorted(folder.glob("additional_chat_templates/*"))]
    version = _digest([(path.name, stat.st_size, stat.st_mtime_ns) for path, stat in files])
    return _cached(
        str(folder), f"{folder.resolve().name}-{_digest(folder.resolve())}", version, cache
    )


def _cached(model: str, label: str, version: str | None, cache: Path) -> Bundle:
    """Without a `version`, any export will do."""
    folder, earlier = cache / "bundles" / label, None
    stamp = folder.with_name(f"{label}.json")
    if folder.exists():
        try:
            earlier = Bundle(folder, cache=cache)
        except BundleError:
            logger.warning("The cached export is damaged; exporting again.")
            shutil.rmtree(folder)
        else:
            if version in (None, read_cached_json(stamp)):
                return earlier
            logger.warning("%s has changed; exporting it again.", model)
    manifest = export(model, folder, "int8", _log_stage)
    write_cached_json(stamp, manifest.source.revision or version)
    logger.info("Exported %s to %s.", model, folder)
    bundle = Bundle(folder, cache=cache)
    if earlier and earlier.id != bundle.id:
        shutil.rmtree(builds_folder(earlier.id, cache), ignore_errors=True)
    return bundle


def _current_revision(name: str) -> str | None:
    """As transformers finds it. None if that cannot be known, or could not be exported."""
    if _missing_packages():
        return None
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    except Exception:  # the client passes on those of its HTTP library too
        return None


def _missing_packages() -> list[str]:
    return [name for name in _EXPORT_PACKAGES if importlib.util.find_spec(name) is None]


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _log_stage(stage: str, done: int, total: int) -> None:
    if done == 0:
        logger.info("%s ...", stage)
