"""A model with a LoRA adapter."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from edgespec.errors import first_line
from edgespec_export.generation import GENERATION_FILE, GenerationConfig, read_generation
from edgespec_export.hub import ADAPTER_CONFIG, Folder
from edgespec_export.json_files import read_json
from edgespec_export.refusals import damaged_file
from edgespec_export.source import ModelSource
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.lora import Adapter, LoraSettings, LoraSource, read_settings
from edgespec_export.tensor_files import ADAPTER_FILES, read_tensors
from edgespec_export.tokenizer import SourceTokenizer, has_tokenizer, read_tokenizer


def read_adapter_config(folder: Folder) -> LoraSettings:
    path = folder.path / ADAPTER_CONFIG
    try:
        return read_settings(read_json(path))
    except ValueError as error:
        raise damaged_file(path, first_line(error)) from error


class AdaptedModel(ModelSource):
    """The adapter's tensors are read at once, since they may grow the vocabulary."""

    def __init__(self, base: ModelSource, folder: Folder, name: str, revision: str | None) -> None:
        self._base, self._folder = base, folder
        self.name, self.revision = name, revision
        self._adapter = Adapter(read_adapter_config(folder), read_tensors(folder, ADAPTER_FILES))
        grown = {"vocab_size": self._adapter.vocab_size} if self._adapter.vocab_size else {}
        text = base.fields.get("text_config")
        self.fields = base.fields | ({"text_config": text | grown} if type(text) is dict else grown)
        self.unties_tables = self._adapter.unties_tables

    def nibble_group_size(self, name: str) -> int | None:
        return None if name in self._adapter.changed else self._base.nibble_group_size(name)

    def tokenizer(self, config: Any) -> SourceTokenizer:
        """Training may have added tokens, or brought another template."""
        if has_tokenizer(self._folder.path):
            return read_tokenizer(self._folder.path, config)
        return self._base.tokenizer(config)

    def generation(self, drop_unsupported: bool) -> GenerationConfig:
        if (self._folder.path / GENERATION_FILE).exists():
            return read_generation(self._folder.path, drop_unsupported)
        return self._base.generation(drop_unsupported)

    def image_processor(self) -> dict[str, Any] | None:
        return self._base.image_processor()

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self._base.tensors()

    def in_own_words(self) -> AbstractContextManager[None]:
        return self._base.in_own_words()

    def open_weights(self, config: Any) -> WeightSource:
        weights = self._base.open_weights(config)
        return LoraSource(weights, self._adapter, config.tie_word_embeddings)
