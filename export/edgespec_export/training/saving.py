"""A training's files: the state to resume from, and the finished checkpoint."""

import json
import logging
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from edgespec.storage.atomic import replacing_file, replacing_folder
from edgespec_export.training.head import Head

logger = logging.getLogger("edgespec.export")

_REMEDY = "set XDG_CACHE_HOME to another folder"


def save_state(path: Path, state: dict[str, Any]) -> None:
    with replacing_file(path, _REMEDY) as file:
        torch.save(state, file)


def read_state(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # the library raises no narrower type
        logger.warning("The saved training is damaged; starting again.")
        return None
    return state


def save_checkpoint(folder: Path, head: Head) -> None:
    with torch.no_grad(), replacing_folder(folder, _REMEDY) as staging:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in head.tensors().items()}
        (staging / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
        (staging / "config.json").write_text(json.dumps(head.config(), indent=1) + "\n")
