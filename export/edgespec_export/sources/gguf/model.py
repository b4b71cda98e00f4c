"""A model in one GGUF file, or split over several."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgespec.errors import ExportError
from edgespec.storage.hub_names import HubName
from edgespec_export.generation import GenerationConfig
from edgespec_export.heads.signs import MTP_PREFIX
from edgespec_export.hub import Folder
from edgespec_export.source import ModelSource
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.gguf import blocks
from edgespec_export.sources.gguf.config import config_fields, sampling_fields
from edgespec_export.sources.gguf.conversions import Conversions
from edgespec_export.sources.gguf.file import Header, split_names, without_split_suffix
from edgespec_export.sources.gguf.names import group_by_name
from edgespec_export.sources.gguf.tokenizer import Vocabulary
from edgespec_export.sources.gguf.weights import GgufSource
from edgespec_export.tokenizer import SourceTokenizer, describe_tokenizer

# Gemma 4's header, with 262,144 tokens, has 16 MB. Only a model's first file has a vocabulary.
_HEADER_BYTES, _LATER_HEADER_BYTES = 24 << 20, 1 << 20
# An image encoder, a draft head, or calibration data. A model made with that also names its type.
_NO_MODEL = re.compile(r"mmproj|(^|/)mtp-|^(?!.*(?<![a-z])i?q\d).*imatrix", re.IGNORECASE)


class GgufModel(ModelSource):
    """`hub_name` is what the user called it, if it is on the Hub."""

    omits_encoders = True

    def __init__(self, folder: Folder, file: str, hub_name: str | None = None) -> None:
        self._folder, self._files = folder, split_names(file)
        self.name, self.revision = hub_name or without_split_suffix(file), folder.revision
        counts = [_HEADER_BYTES] + [_LATER_HEADER_BYTES] * len(self._files)
        with tempfile.TemporaryDirectory() as scratch:
            starts = zip(self._files, counts, strict=False)
            paths = [folder.start_of(name, count, Path(scratch)) for name, count in starts]
            self._header = Header(hub_name or str(folder.path / file), paths)
            self.fields = config_fields(self._header, self._read_vector)
        self._tensors = group_by_name(self._header, self.fields)
        self._vocabulary = Vocabulary(self._header)

    def nibble_group_size(self, name: str) -> int | None:
        # A blueprint without weights may name each expert apart.
        name = re.sub(r"\w+\.experts\.\d+\.(w2|down_proj)\..*", "mlp.experts.down_proj", name)
        name = re.sub(r"\w+\.experts\.\d+\..*", "mlp.experts.gate_up_proj", name)
        kinds = {tensor.kind for tensor in self._tensors.get(name, ())}
        has_nibbles = len(kinds) == 1 and blocks.has_nibbles(*kinds)
        is_copied = has_nibbles and Conversions(self.fields).keeps_groups(name)
        return blocks.GROUP_SIZE if is_copied else None

    def tokenizer(self, config: Any) -> SourceTokenizer:
        return describe_tokenizer(self._vocabulary.tokenizer(self._folder.path / "tokenizer.json"))

    def generation(self, drop_unsupported: bool) -> GenerationConfig:
        fields = sampling_fields(self._header) | {"eos_token_id": self._vocabulary.end_ids()}
        return GenerationConfig(Path(self._header.name), fields, drop_unsupported)

    @contextlib.contextmanager
    def in_own_words(self) -> Iterator[None]:
        try:
            yield
        except ExportError as error:
            problem = re.sub(r"(its )?config\.json", "the header", str(error).rpartition("; ")[0])
            raise ExportError(
                f"In {self._header.name}, {problem[:1].lower()}{problem[1:]}; "
                "download or convert it again, or choose another model."
            ) from error

    def open_weights(self, config: Any) -> WeightSource:
        return self._open(mtp=False)

    @property
    def has_mtp(self) -> bool:
        return any(name.startswith(MTP_PREFIX) for name in self._tensors)

    @property
    def is_only_mtp(self) -> bool:
        return self.has_mtp and not any(n.startswith("model.layers.") for n in self._tensors)

    def mtp_tensors(self) -> dict[str, torch.Tensor]:
        """As floats."""
        source = self._open(mtp=True)
        return {name: source.floats(name) for name in source.shapes}

    def _open(self, mtp: bool) -> WeightSource:
        self._folder.fetch(self._files)
        paths = [self._folder.path / name for name in self._files]
        return GgufSource(self._header, paths, self.fields, mtp)

    def _read_vector(self, name: str) -> list[float]:
        tensor = self._header.tensors.get(name)
        if tensor is None or tensor.kind not in blocks.FLOAT_KINDS or len(tensor.shape) != 1:
            raise self._header.damaged(f"it has no vector {name}")
        data = self._folder.read(self._files[tensor.file], tensor.offset, tensor.nbytes)
        values: list[float] = blocks.dequantise(
            np.frombuffer(bytearray(data), np.uint8), tensor.kind
        ).tolist()
        return values


def model_files(folder: Folder) -> list[str]:
    """The first file of each model."""
    names = (name for name in folder.file_names() if name.endswith(".gguf"))
    return [n for n in names if split_names(n)[0] == n and not _NO_MODEL.search(n)]


def choose_file(repository: Folder, name: HubName) -> str:
    files = model_files(repository)
    if name.file:
        # A draft head is no model, but may be asked for.
        is_there = split_names(name.file)[0] in files or name.file in repository.file_names()
        found = [name.file] if is_there else []
    else:
        tag = re.compile(rf"(^|[-./_]){re.escape(name.tag or '')}[.-]", re.IGNORECASE)
        found = list(filter(tag.search, files))
    if len(found) != 1:
        problem = "has several GGUF files for" if found else "has no GGUF file"
        choices = f"choose from {', '.join(found or files)}" if files else "check the name"
        raise ExportError(f"{name.repository} {problem} {name.file or name.tag}; {choices}.")
    return found[0]
