"""Finding a checkpoint's vision encoder, and writing it into a bundle with a check."""

import contextlib
import copy
import dataclasses
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from edgespec.bundle.encoder.graph import EncoderGraph, relative_error, run_encoder
from edgespec.bundle.tensors import WEIGHT_BITS, Floats
from edgespec.bundle.vision import BUDGETS, Preprocessing, Vision
from edgespec.device.host import require_memory
from edgespec.errors import ExportError
from edgespec.images.inputs import encoder_inputs, output_name
from edgespec.images.picture import Picture
from edgespec.storage.disk import require_disk
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.lazy_model import load_with_transformers
from edgespec_export.source import ModelSource
from edgespec_export.vision.gemma3 import Gemma3
from edgespec_export.vision.gemma4 import Gemma4, Gemma4Unified
from edgespec_export.vision.idefics3 import Idefics3
from edgespec_export.vision.qwen3_vl import Qwen3Vl, Qwen35
from edgespec_export.vision.tensors import TEXT_ONLY, TowerTensors, own_name
from edgespec_export.vision.tower import Tower, unreadable, unsupported

logger = logging.getLogger("edgespec.export")

T = TypeVar("T")

#: By the `model_type` of the whole checkpoint.
TOWERS: dict[str, type[Tower]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen3_vl": Qwen3Vl,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
}
# Of the rows' RMS error over their RMS. A mistake gives about 1.
_MOST_ERROR = {"fp32": 0.001, "fp16": 0.02, "int8": 0.25}


def find_tower(source: ModelSource, tokenizer: Any, vocab_size: int) -> Tower | None:
    """None for a text model, and with a warning for one that lacks what images need."""
    if source.omits_encoders and "image" in str(tokenizer.chat_template):
        return _do_without(f"{source.name} holds no vision encoder, and edgespec reads no mmproj")
    if not source.fields.get("vision_config") or source.fields["model_type"] not in TOWERS:
        return None
    model_type, settings = source.fields["model_type"], source.image_processor()
    if settings is None:
        return _do_without(f"{source.name} has no preprocessor_config.json")
    try:
        fields = {name: value for name, value in source.fields.items() if name != "auto_map"}
        config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(fields))
        tower = TOWERS[model_type](config, settings, tokenizer)
        is_possible = tower.vision.is_possible(vocab_size)
    except ExportError:
        raise
    except Exception as error:  # transformers' validators raise several types
        raise unreadable("The settings of the vision encoder are not valid", error) from error
    if not is_possible:
        raise unsupported(f"The vision encoder reads images as {tower.vision.preprocessing}")
    if tower.spelling(tower.vision.placeholder) not in _rendered_image(tokenizer):
        return _do_without(f"{source.name} has no chat template that shows images")
    return tower


def write_encoder(
    tower: Tower, stored: Mapping[str, torch.Tensor], folder: Path, weights: str, stand_in: Floats
) -> Vision:
    """The decoder adds the first output to `stand_in`, its embedding of that token."""
    tensors, builder = TowerTensors(stored), EncoderBuilder(folder, weights)
    count = sum(
        math.prod(s) for name, s in tensors.shapes.items() if name.startswith(tower.modules)
    )
    require_memory(4 * count, "The vision encoder's weights", TEXT_ONLY)
    require_disk(folder, count * max(WEIGHT_BITS[weights], 8) // 8, TEXT_ONLY)
    tables, (first, *deep) = _build(tower, builder, tensors)
    outputs = _by_name([builder.affine(first, None, -torch.tensor(stand_in)), *deep])
    how, picture = tower.vision.preprocessing, _test_card()
    (pixels,) = Picture(picture, "The test card", tower.vision, _least_budget(how)).tiles()
    inputs = encoder_inputs(pixels, how, {name: table.numpy() for name, table in tables.items()})
    encoder = builder.finish(outputs, [inputs], how.most_patches)

    found = run_encoder(encoder.graph, encoder.weights, {n: x[None] for n, x in inputs.items()})
    found[output_name(0)] += stand_in
    expected = _by_name([x.numpy()[None] for x in _original_rows(tower, tensors, picture)])
    are_alike = {n: x.shape for n, x in found.items()} == {n: x.shape for n, x in expected.items()}
    error = relative_error(expected, found) if are_alike else 1.0
    if not error <= (limit := _MOST_ERROR[encoder.graph.weights]):
        remedy = "" if weights in ("fp16", "fp32") else "try --weights fp16, or "
        raise ExportError(
            f"The vision encoder differs from transformers' (error {error:.2g}, limit {limit}); "
            f"{remedy}{TEXT_ONLY}."
        )
    return dataclasses.replace(tower.vision, error=error)


def outline_encoder(tower: Tower, weights: str) -> EncoderGraph:
    """From the config alone: transformers knows the tensors' shapes."""
    with _explaining_failure():
        state = load_with_transformers(tower.config, "AutoModel").state_dict()
    zeros = {name: torch.zeros(()).expand(x.shape) for name, x in state.items()}
    with tempfile.TemporaryDirectory() as scratch:
        builder = EncoderBuilder(Path(scratch), weights)
        _, outputs = _build(tower, builder, TowerTensors(zeros))
        return builder.outline(_by_name(outputs), tower.vision.preprocessing.most_patches)


def _build(
    tower: Tower, builder: EncoderBuilder, tensors: TowerTensors
) -> tuple[dict[str, torch.Tensor], list[str]]:
    tables, outputs = tower.tables(tensors), tower.build(builder, tensors)
    for name, table in tables.items():
        builder.table(name, table)
    return tables, outputs


def _do_without(reason: str) -> Tower | None:
    logger.warning("%s, so the bundle takes only text.", reason)
    return None


def _rendered_image(tokenizer: Any) -> str:
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look."}]}
    try:
        return str(tokenizer.apply_chat_template([message], tokenize=False))
    except Exception:  # there may be none, and a template is a program
        return ""


def _least_budget(how: Preprocessing) -> float:
    return 0 if how.splits else BUDGETS["low"]


def _by_name(outputs: Sequence[T]) -> dict[str, T]:
    return {output_name(index): x for index, x in enumerate(outputs)}


def _original_rows(tower: Tower, tensors: TowerTensors, picture: Image.Image) -> list[torch.Tensor]:
    with _explaining_failure():
        model = load_with_transformers(tower.config, "AutoModel")
        names = [name for name in model.state_dict() if name.startswith(tower.modules)]
        values = {name: tensors.floats(own_name(name)) for name in names}
        model.load_state_dict(values, strict=False, assign=True)
        with torch.no_grad():
            return tower.original_rows(model, picture)


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ExportError):
        raise
    except Exception as error:  # transformers raises no common type
        raise unreadable("transformers cannot run the vision encoder", error) from error


def _test_card() -> Image.Image:
    """Smooth areas, edges and noise, as a photograph has."""
    y, x = np.mgrid[:224, :320]
    noise = np.random.default_rng(0).integers(0, 24, (224, 320, 3))
    picture = Image.fromarray((np.stack([x * 0.7, y, (x + y) * 0.4], -1) + noise).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.ellipse((20, 10, 130, 110), fill="red", outline="black", width=4)
    draw.rectangle((170, 20, 300, 90), fill="white")
    draw.polygon([(60, 210), (150, 120), (280, 200)], fill="green", outline="yellow")
    return picture
