"""A checkpoint's tensors: safetensors or .bin, in one file or in shards."""

import pickle
import zipfile
from pathlib import Path

import safetensors.torch
import torch

from edgespec.errors import ExportError, first_line
from edgespec_export.refusals import damaged_file, missing_file
from edgespec_export.source import WEIGHT_FILES, shard_names

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """The tensors are mapped, not read, so only those in use take memory."""
    tensors: dict[str, torch.Tensor] = {}
    for path in _weight_files(folder):
        tensors |= _read_file(path)
    for name, tensor in tensors.items():
        if tensor.dtype not in _FLOAT_TYPES:
            raise ExportError(
                f"Tensor {name} is of type {tensor.dtype}, so the checkpoint is already quantised; "
                "export the model's original float checkpoint."
            )
    # Old checkpoints store these, and transformers computes them from the config all the same.
    return {n: t.detach() for n, t in tensors.items() if not n.endswith("rotary_emb.inv_freq")}


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in shard_names(index)]
    raise ExportError(
        f"{folder} has neither model.safetensors nor pytorch_model.bin, nor an index of their "
        "shards; give a complete Hugging Face checkpoint."
    )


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
