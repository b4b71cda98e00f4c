"""What sentence-transformers' own files say: the pooling, the layers after it, and the prompts."""

import typing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from edgespec.bundle.embedding_bundle import PoolingMode
from edgespec.errors import ExportError, first_line
from edgespec.typed_json import as_type, parse_json
from edgespec_export.hub import CONFIG, MODULES, Folder
from edgespec_export.json_files import read_json
from edgespec_export.refusals import damaged_file
from edgespec_export.tensor_files import MODEL_FILES, read_tensors

_TRANSFORMER_FILES = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert")]
_TRANSFORMER_FILES += [f"sentence_{kind}_config.json" for kind in ("camembert", "xlm-roberta")]
_MODEL_FILE = "config_sentence_transformers.json"
# In the order in which their results stand side by side.
_OLD_MODES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VECTOR = "sentence_embedding"
# The settings that change a vector, with the values that edgespec implements.
_USUAL: dict[str, list[object]] = {
    "model_type": ["SentenceTransformer"],
    "transformer_task": ["feature-extraction"],
    "processing_kwargs": [{}],
    "query_length": [],
    "document_length": [],
    "module_input_name": [_VECTOR],
    "module_output_name": [_VECTOR, "token_embeddings"],
    "use_residual": [False],
    "activation_function": ["torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"],
}


@dataclass(frozen=True)
class _Module:
    type: str
    path: str

    @property
    def kind(self) -> str:
        """A class of the repository's own keeps its whole name."""
        is_theirs = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_theirs else f"custom {self.type}"


@dataclass(frozen=True)
class _Settings:
    """Of all its files together."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    include_prompt: bool = True
    pooling_mode: PoolingMode | list[PoolingMode] | None = None


class Modules:
    """Transformer, Pooling, any number of Dense, and perhaps Normalize. It reads no weights."""

    def __init__(self, folder: Folder) -> None:
        self._folder, modules = folder, _read_modules(folder.path / MODULES)
        kinds = [module.kind for module in modules]
        self.normalise = kinds[-1:] == ["Normalize"]
        self._dense = modules[2 : len(modules) - self.normalise]
        usual = ["Transformer", "Pooling", *["Dense"] * len(self._dense)]
        if kinds != usual + ["Normalize"] * self.normalise or modules[0].path not in ("", "."):
            raise ExportError(
                f"{folder.name} has the modules {', '.join(kinds) or 'none'}, but edgespec takes a "
                "Transformer in the top folder, a Pooling, Dense layers and a Normalize; choose "
                "a model of that kind, or save an old one again with sentence-transformers."
            )
        configs = [str(PurePosixPath(module.path, CONFIG)) for module in modules[1:]]
        folder.fetch([*_TRANSFORMER_FILES, _MODEL_FILE, *configs])
        fields = self._read(configs[0])
        old_modes = [mode for key, mode in _OLD_MODES.items() if fields.get(key)] or ["mean"]
        for name in [_MODEL_FILE, *reversed(_TRANSFORMER_FILES), *configs[1:]]:
            fields = (self._read(name) if (folder.path / name).exists() else {}) | fields
        try:
            self.settings: _Settings = as_type(_Settings, fields)
        except ValueError as error:
            raise damaged_file(folder.path, first_line(error)) from error
        modes = self.settings.pooling_mode or old_modes
        self.modes = typing.cast(list[PoolingMode], [modes] if isinstance(modes, str) else modes)
        self.prompts = {name: text or "" for name, text in (self.settings.prompts or {}).items()}
        if self.settings.default_prompt_name not in (None, *self.prompts):
            raise damaged_file(folder.path / _MODEL_FILE, "its default prompt is not listed")
        if any(self.prompts.values()) and not self.settings.include_prompt:
            raise _unsupported(folder.path / configs[0], "include_prompt", False)

    def dense_layers(self, width: int) -> list[tuple[torch.Tensor, bool]]:
        """Each one's weight with its bias as a last column, and whether tanh follows."""
        layers, size = [], width * len(self.modes)
        for module in self._dense:
            fields = self._read(str(PurePosixPath(module.path, CONFIG)))
            tensors = read_tensors(self._folder, [f"{module.path}/{n}" for n in MODEL_FILES])
            weight = tensors.get("linear.weight", torch.empty(0))
            bias = tensors.get("linear.bias", torch.zeros(len(weight)))
            if weight.shape[1:] != (size,) or bias.shape != weight.shape[:1]:
                raise damaged_file(self._folder.path / module.path, "its tensors do not fit")
            has_tanh = not str(fields.get("activation_function")).endswith("Identity")
            layers.append((torch.cat([weight, bias[:, None]], 1).float(), has_tanh))
            size = len(weight)
        return layers

    def _read(self, name: str) -> dict[str, Any]:
        fields = read_json(self._folder.path / name)
        for key, usual in _USUAL.items():
            if fields.get(key) not in (None, *usual):
                raise _unsupported(self._folder.path / name, key, fields[key])
        return fields


def _read_modules(path: Path) -> list[_Module]:
    try:
        modules: list[_Module] = as_type(list[_Module], parse_json(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise damaged_file(path, first_line(error)) from error
    paths = [PurePosixPath(module.path) for module in modules]
    if any(each.is_absolute() or ".." in each.parts for each in paths):
        raise damaged_file(path, "a module lies outside the model's folder")
    return modules


def _unsupported(path: Path, key: str, value: object) -> ExportError:
    return ExportError(
        f"{path} sets {key} to {str(value)[:80]}, which edgespec does not implement; "
        "choose a model without that setting."
    )
