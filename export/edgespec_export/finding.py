"""From the name that a user gives to a model, of which only the small files are read."""

from pathlib import Path

from edgespec.bundle.replacing import kind_of
from edgespec.errors import ExportError
from edgespec.storage.hub_names import hub_name
from edgespec.storage.paths import user_path
from edgespec_export.adapted import AdaptedModel, read_adapter_config
from edgespec_export.checkpoint import Checkpoint
from edgespec_export.heads.signs import looks_like_head
from edgespec_export.hub import ADAPTER_CONFIG, CONFIG, MODULES, Folder, Repository
from edgespec_export.refusals import missing_file
from edgespec_export.source import ModelSource
from edgespec_export.sources.gguf.model import GgufModel, choose_file, model_files
from edgespec_export.tensor_files import MODEL_FILES
from edgespec_export.tokenizer import has_tokenizer


def find_model(model: str, revision: str | None = None, adapter: str | None = None) -> ModelSource:
    """`revision` is the model's, and not the adapter's."""
    if adapter is None:
        return _find(model, revision, is_base=False)
    folder = find_folder(adapter, None)
    if not (folder.path / ADAPTER_CONFIG).exists():
        raise ExportError(
            f"{adapter} has no {ADAPTER_CONFIG}; give the folder or the Hub id of a PEFT adapter."
        )
    base = _find(model, revision, is_base=True)
    trained_on = read_adapter_config(folder).base_model_name_or_path or "an unnamed model"
    if base.rescales_inputs and Path(trained_on).name != Path(base.name).name:
        raise ExportError(
            f"{adapter} was trained on {trained_on}, and does not fit the rescaled channels of "
            f"{model}; give that model instead, or correct base_model_name_or_path if it is this."
        )
    return AdaptedModel(base, folder, f"{base.name}+{folder.name}", base.revision)


def find_gguf(model: str, revision: str | None) -> GgufModel | None:
    """None if it is named like a folder or a whole repository."""
    on_hub, path = hub_name(model), user_path(model)
    if revision is not None and not on_hub:
        raise ExportError(f"{model} is not on the Hub, so it has no revisions; omit --revision.")
    if on_hub and on_hub.is_gguf:
        repository = Repository(on_hub.repository, revision, has_config=False)
        return GgufModel(repository, choose_file(repository, on_hub), model)
    if not on_hub and (path.is_file() or (path.suffix == ".gguf" and not path.is_dir())):
        return GgufModel(Folder(path.parent), path.name)
    return None


def _find(model: str, revision: str | None, is_base: bool) -> ModelSource:
    if file := find_gguf(model, revision):
        if file.is_only_mtp:
            raise _is_a_head(model)
        return file
    folder = find_folder(model, revision)
    has_config = (folder.path / CONFIG).exists()
    if (folder.path / ADAPTER_CONFIG).exists():
        if not has_config or not _has_weights(folder):
            return _with_its_base(model, folder, is_base)
        if not is_base:
            raise ExportError(
                f"{model} holds both a model and an adapter ({ADAPTER_CONFIG}); add `--adapter "
                f"{model}` to merge it, or remove the adapter's files if it is merged already."
            )
    if (folder.path / MODULES).exists():
        raise ExportError(
            f"{model} is an embedding model and writes no text; run `edgespec export {model} -o "
            "BUNDLE`, and give that as embedding_bundle, or to `edgespec info`."
        )
    if looks_like_head(folder):
        raise _is_a_head(model)
    # Repositories of GGUF files often have a config.json too.
    if not (has_config and has_tokenizer(folder.path)) and not _has_weights(folder):
        if files := model_files(folder):
            raise ExportError(
                f"{model} holds GGUF files; name one of them, such as {Path(model, files[0])}."
            )
        if not has_config:
            raise missing_file(Path(model, CONFIG))
    return Checkpoint(folder)


def _with_its_base(model: str, folder: Folder, is_base: bool) -> ModelSource:
    settings = read_adapter_config(folder)
    name = settings.base_model_name_or_path or ""
    command = f"`edgespec export BASE --adapter {model}`"
    if is_base or not name or not (hub_name(name) or user_path(name).exists()):
        problem = "an adapter, and no base" if is_base else f"an adapter for {name!r}, not found"
        raise ExportError(f"{model} is {problem}; run {command}.")
    try:
        base = _find(name, settings.revision if hub_name(name) else None, is_base=True)
    except ExportError as error:
        hint = f"the adapter names the base {name}, and {command} takes another"
        raise ExportError(f"{str(error).removesuffix('.')} ({hint}).") from error
    return AdaptedModel(base, folder, folder.name, folder.revision)


def find_folder(name: str, revision: str | None) -> Folder:
    if (on_hub := hub_name(name)) and not on_hub.is_gguf:
        return Repository(name, revision)
    path = user_path(name)
    if not path.is_dir():
        raise ExportError(
            f"{name} is neither a folder nor a Hub id; give the folder that holds its config, "
            "or an id such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    if not (path / CONFIG).exists() and (kind := kind_of(path)):
        raise ExportError(
            f"{name} is an exported {kind}, and no checkpoint; use it as it is, or give the "
            "checkpoint that it was made from."
        )
    return Folder(path)


def _has_weights(folder: Folder) -> bool:
    return any(name.startswith(MODEL_FILES) for name in folder.file_names())


def _is_a_head(model: str) -> ExportError:
    return ExportError(
        f"{model} looks like a draft head's checkpoint, and no model; import it with `edgespec "
        f"export {model} --for BUNDLE -o HEAD`, where BUNDLE is its target's."
    )
