"""The language model within a checkpoint that also holds other networks."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from edgespec_export.refusals import refusal

_NESTED = re.compile(r"^(?:(?:model\.)?(?:language_model\.|text_model\.)+(?:model\.)?)")
_HEAD = "lm_head."
# Encoders of images and sound, and a head that only drafts.
_OTHER_NETWORKS = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)"
    r"|multi_modal_projector|vision_model|connector|mtp)\."
)


def text_fields(fields: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """What config.json would hold for the language model alone."""
    text = fields.get("text_config")
    if not isinstance(text, dict):
        raise refusal("text_config", text, "it must describe the language model")
    if text.get("model_type") not in (None, model_type, fields["model_type"]):
        raise refusal("text_config.model_type", text["model_type"], f"it must be {model_type}")
    outer = {n: fields[n] for n in ("eos_token_id", "auto_map") if fields.get(n) is not None}
    # Either may be a default that was saved. If one ties them, the tensors decide.
    ties = [f["tie_word_embeddings"] for f in (fields, text) if "tie_word_embeddings" in f]
    outer |= {"tie_word_embeddings": any(ties)} if ties else {}
    return text | outer | {"model_type": model_type, "architectures": None}


def text_name(name: str) -> str | None:
    """Of a tensor or a module, as the language model alone has it. None for another network's."""
    own = _NESTED.sub("model.", name).replace(f"model.{_HEAD}", _HEAD)
    return None if _OTHER_NETWORKS.match(own) else own


class TextTensors(Mapping[str, torch.Tensor]):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._stored_as = {own: name for name in tensors if (own := text_name(name))}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[self._stored_as[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_as)

    def __len__(self) -> int:
        return len(self._stored_as)
