"""What a family's vision encoder must say about itself."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import transformers
from PIL import Image

from edgespec.bundle.vision import Preprocessing, Resizing, Vision
from edgespec.errors import ExportError, first_line
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.vision.tensors import TEXT_ONLY, TowerTensors


class Tower(ABC):
    """Making one reads no weights, and refuses what is not implemented."""

    #: transformers' class, in its form that needs no torchvision.
    processor_class: str
    #: The starts of its tensors' names.
    modules: tuple[str, ...]
    #: Whether only layers with a window let the rows of an image see each other, if any do.
    full_layers_are_causal = False

    def __init__(self, config: Any, settings: dict[str, Any], tokenizer: Any) -> None:
        self.config, self._tokenizer = config, tokenizer
        self.processor = getattr(transformers, self.processor_class).from_dict(settings)
        self.require(do_resize=True, do_rescale=True)
        self.vision = self._describe()
        self.spelling(self.vision.token)

    @abstractmethod
    def _describe(self) -> Vision: ...

    @property
    def deep_layers(self) -> int:
        """The decoder's first layers, after each of which another output is added to the stream."""
        return 0

    @abstractmethod
    def tables(self, tensors: TowerTensors) -> dict[str, torch.Tensor]:
        """From which `edgespec/images/inputs.py` makes the encoder's inputs."""

    @abstractmethod
    def build(self, encoder: EncoderBuilder, tensors: TowerTensors) -> list[str]:
        """The rows that replace the embedding, and then those for the `deep_layers`."""

    @abstractmethod
    def original_rows(self, model: Any, picture: Image.Image) -> list[torch.Tensor]:
        """The same from transformers and its processor, with `detail` low."""

    def require(self, **wanted: bool) -> None:
        for name, value in wanted.items():
            if bool(getattr(self.processor, name)) != value:
                raise unsupported(f"The image processor's {name} is {not value}")

    def preprocessing(
        self, resizing: Resizing, patch: int, merge: int, **sizes: Any
    ) -> Preprocessing:
        processor = self.processor
        given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        scale = 255 * processor.rescale_factor
        mean, std = (
            (torch.tensor(v, dtype=torch.float64).expand(3) / scale).tolist() for v in given
        )
        return Preprocessing(resizing, int(processor.resample), mean, std, patch, merge, **sizes)

    def spelling(self, token: int) -> str:
        added = self._tokenizer.added_tokens_decoder.get(token)
        if added is None:
            raise unsupported(f"config.json names {token} for images, which is no special token")
        return str(added.content)


def axial_frequencies(config: Any, head_dim: int, usual_base: float) -> torch.Tensor:
    """The first half of a head's pairs turn by a patch's row, and the others by its column."""
    base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", usual_base)
    frequencies = 1 / base ** (torch.arange(0, head_dim // 2, 2).float() / (head_dim // 2))
    return torch.block_diag(frequencies, frequencies)


def unsupported(problem: str) -> ExportError:
    return ExportError(f"{problem}, which is not supported; {TEXT_ONLY}.")


def unreadable(what: str, error: Exception) -> ExportError:
    reason = first_line(error.__cause__ or error)
    return ExportError(f"{what} ({reason}); download or save the checkpoint again, or {TEXT_ONLY}.")
