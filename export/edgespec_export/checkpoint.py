"""A Hugging Face checkpoint, of floats or quantised."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from edgespec.errors import first_line
from edgespec_export.config import pop_quantisation
from edgespec_export.generation import GenerationConfig, read_generation
from edgespec_export.hub import CONFIG, Folder
from edgespec_export.json_files import read_json
from edgespec_export.multimodal import TextTensors
from edgespec_export.refusals import damaged_file
from edgespec_export.source import ModelSource
from edgespec_export.sources.awq import Awq
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.compressed_tensors import CompressedTensors
from edgespec_export.sources.floats import FloatSource
from edgespec_export.sources.gptq import Gptq
from edgespec_export.sources.modelopt import ModelOpt
from edgespec_export.sources.packed import Format, PackedSource, require_one_of
from edgespec_export.tensor_files import MODEL_FILES, read_tensors
from edgespec_export.tokenizer import SourceTokenizer, read_tokenizer

_FORMATS: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
}
# Older versions of these tools keep their settings in a file of their own.
_OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class Checkpoint(ModelSource):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.name, self.revision = folder.name, folder.revision
        self.fields = read_json(folder.path / CONFIG)
        self._format = self._read_format()

    def nibble_group_size(self, name: str) -> int | None:
        """Every matrix of the layers is taken to be quantised."""
        packing = self._format
        if not packing or packing.bits > 4 or ".layers." not in name:
            return None
        return packing.stated_group_size if packing.is_likely_copied(name) else None

    def tokenizer(self, config: Any) -> SourceTokenizer:
        return read_tokenizer(self._folder.path, config)

    def generation(self, drop_unsupported: bool) -> GenerationConfig:
        return read_generation(self._folder.path, drop_unsupported)

    def image_processor(self) -> dict[str, Any] | None:
        whole, own = (self._folder.path / f"{n}_config.json" for n in ("processor", "preprocessor"))
        nested = read_json(whole).get("image_processor") if whole.exists() else None
        return nested if isinstance(nested, dict) else read_json(own) if own.exists() else None

    def tensors(self) -> Mapping[str, torch.Tensor]:
        own_names = self._format.file_names if self._format else ()
        return read_tensors(self._folder, MODEL_FILES + own_names)

    def open_weights(self, config: Any) -> WeightSource:
        tensors = TextTensors(self.tensors())
        return PackedSource(tensors, self._format) if self._format else FloatSource(tensors)

    def _read_format(self) -> Format | None:
        path = self._folder.path / CONFIG
        settings = pop_quantisation(self.fields)
        for name, method in _OWN_FILES.items():
            if not settings and (own := self._folder.path / name).exists():
                path, stated = own, read_json(own)
                settings = {"quant_method": method, **stated}
        if not settings:
            return None
        try:
            settings = settings | settings.get("quantization", {})
            method = settings.get("quant_method") or settings.get("producer", {}).get("name")
            algorithm = str(settings.get("quant_algo"))
            self.rescales_inputs = method == "awq" or "_AWQ" in algorithm or "_SQ" in algorithm
            return _FORMATS[require_one_of("quant_method", method, _FORMATS)](settings)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"its quantisation settings are malformed: {first_line(error)}"
            raise damaged_file(path, reason) from error
