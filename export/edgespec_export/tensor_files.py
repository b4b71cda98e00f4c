"""Tensors in safetensors or .bin, in one file or in shards."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch

from edgespec.errors import ExportError, first_line
from edgespec_export.hub import Folder
from edgespec_export.json_files import read_json
from edgespec_export.refusals import damaged_file, missing_file

# Many repositories hold the weights twice, so the second kind is fetched only if need be.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MAPPED_BYTES = 1 << 29


def read_tensors(
    folder: Folder, names: Sequence[str] = MODEL_FILES, start: str = ""
) -> Mapping[str, torch.Tensor]:
    """Those whose names have this start. Shards that hold none are not fetched."""
    return _MappedTensors([folder.path / name for name in _fetch(folder, names, start)], start)


class _MappedTensors(Mapping[str, torch.Tensor]):
    """Pages that were read stay in memory while they are mapped, so files are mapped anew."""

    def __init__(self, paths: Sequence[Path], start: str) -> None:
        self._files = {path: _read_file(path) for path in paths}
        # Old checkpoints store inv_freq, and transformers computes it from the config all the same.
        self._paths = {
            name: path
            for path, tensors in self._files.items()
            for name in tensors
            if name.startswith(start) and not name.endswith("rotary_emb.inv_freq")
        }
        self._bytes_given = 0

    def __getitem__(self, name: str) -> torch.Tensor:
        path = self._paths[name]
        if self._bytes_given > _MAPPED_BYTES:
            self._files = {p: t for p, t in self._files.items() if p.suffix != ".safetensors"}
            self._bytes_given = 0
        if path not in self._files:
            self._files[path] = _read_file(path)
        self._bytes_given += self._files[path][name].nbytes
        return self._files[path][name].detach()

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def _fetch(folder: Folder, names: Sequence[str], start: str) -> list[str]:
    for name in names:
        folder.fetch([name, f"{name}.index.json"])
        if (folder.path / name).exists():
            return [name]
        if (index := folder.path / f"{name}.index.json").exists():
            shards = _shard_names(index, start)
            folder.fetch(shards)
            return shards
    raise ExportError(
        f"{folder.path} has neither {' nor '.join(names)}, nor an index of their shards; "
        "give a complete Hugging Face checkpoint."
    )


def _shard_names(index: Path, start: str) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise damaged_file(index, "it has no weight_map")
    return sorted({str(shard) for name, shard in shards.items() if name.startswith(start)})


def _read_file(path: Path) -> dict[str, torch.Tensor]:
    if not path.exists():
        raise missing_file(path)
    try:
        if path.suffix == ".safetensors":
            loaded = safetensors.torch.load_file(path)
        else:
            loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ExportError(
            f"{path} is damaged or holds code, which is never run; "
            "use a checkpoint of weights only, best in safetensors."
        ) from error
    except Exception as error:  # each reader has its own types
        raise damaged_file(path, first_line(error)) from error
    if not isinstance(loaded, dict) or not all(map(torch.is_tensor, loaded.values())):
        raise damaged_file(path, "it is not a dictionary of tensors")
    return loaded
