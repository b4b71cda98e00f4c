"""What the exporter needs of a model, whatever its format and wherever it is."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from edgespec_export.generation import GenerationConfig
from edgespec_export.sources.base import WeightSource
from edgespec_export.tokenizer import SourceTokenizer


class ModelSource(ABC):
    """Only `open_weights` downloads gigabytes, so an unsupported model is refused before that."""

    name: str
    #: The commit, for a model from the Hub.
    revision: str | None
    #: What config.json would hold for the float model.
    fields: dict[str, Any]
    #: Whether its embedding and its head differ, whatever `fields` say.
    unties_tables = False
    #: As AWQ and SmoothQuant do, so that its matrices are no longer the float model's.
    rescales_inputs = False
    #: Whether its format leaves out a vision encoder that the model may have.
    omits_encoders = False

    @abstractmethod
    def nibble_group_size(self, name: str) -> int | None:
        """For a tensor of at most four bits that can be copied, by its header or the config."""

    @abstractmethod
    def tokenizer(self, config: Any) -> SourceTokenizer: ...

    @abstractmethod
    def generation(self, drop_unsupported: bool) -> GenerationConfig: ...

    def image_processor(self) -> dict[str, Any] | None:
        """Its settings, if it has any."""
        return None

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Of every network in it, as they are stored, if it may have several."""
        return {}

    def in_own_words(self) -> contextlib.AbstractContextManager[None]:
        """For errors that blame config.json, which not every format has."""
        return contextlib.nullcontext()

    @abstractmethod
    def open_weights(self, config: Any) -> WeightSource: ...
