"""A GGUF file's tensors, under transformers' names and in its row order."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgespec.errors import ExportError
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.gguf import blocks
from edgespec_export.sources.gguf.file import Header, StoredTensor
from edgespec_export.sources.quantised import Quantised

#: These become settings of RoPE.
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm.{}",
    "ffn_norm": "post_attention_layernorm.{}",
    "attn_output": "self_attn.o_proj.{}",
    **{f"attn_{x}": f"self_attn.{x}_proj.{{}}" for x in ("q", "k", "v", "qkv")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm.{{}}" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj.{{}}" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate.{}",
    **{f"ffn_{x}_exps": "mlp.experts.gate_up_proj" for x in ("gate", "up", "gate_up")},
    "ffn_down_exps": "mlp.experts.down_proj",
}
_IN_LAYERS_OF_FAMILIES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj.{}"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer.{}",
        **{f"ffn_{x}_exps": "block_sparse_moe.input_linear.{}" for x in ("gate", "up", "gate_up")},
        "ffn_down_exps": "block_sparse_moe.output_linear.{}",
    },
}
# For these, llama.cpp's RoPE turns neighbouring dimensions, so its converter interleaves q and k.
_INTERLEAVED = ("llama", "mixtral", "granite", "granitemoe", "smollm3")


def group_by_name(header: Header, family: str) -> dict[str, list[StoredTensor]]:
    """Experts' gate and up are one tensor to transformers, and the gate comes first."""
    in_layers = _IN_LAYERS | _IN_LAYERS_OF_FAMILIES.get(family, {})
    named: dict[str, list[StoredTensor]] = {}
    for stored_name, tensor in sorted(header.tensors.items()):
        if stored_name in _ROPE_TENSORS:
            continue
        name = _OUTSIDE_LAYERS.get(stored_name)
        match = re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", stored_name)
        if match and match[2] in in_layers and not stored_name.endswith("_exps.bias"):
            name = f"model.layers.{match[1]}.{in_layers[match[2]].format(match[3])}"
        if name is None:
            raise ExportError(
                f"{header.name} has a tensor {stored_name} that a {family} model does not use; "
                "choose a file of an unmodified architecture."
            )
        if not blocks.can_dequantise(tensor.kind):
            raise header.refusal(f"the type of {stored_name}", tensor.kind.name)
        earlier = named.setdefault(name, [])
        if 0 in tensor.shape or any(len(t.shape) != 3 or t.shape != tensor.shape for t in earlier):
            raise header.damaged(f"{stored_name} has the shape {list(tensor.shape)}")
        earlier.append(tensor)
    return named


class GgufSource(WeightSource):
    def __init__(self, header: Header, paths: Sequence[Path], config: Mapping[str, Any]) -> None:
        # Copy-on-write, since torch has no tensors that are read-only.
        self._files = [np.memmap(path, mode="c") for path in paths]
        self._tensors = group_by_name(header, config["model_type"])
        self._head_dim = config["head_dim"]
        self._is_interleaved = config["model_type"] in _INTERLEAVED
        self.shapes = {name: _joined_shape(pieces) for name, pieces in self._tensors.items()}
        self.stored_bytes = sum(tensor.nbytes for tensor in header.tensors.values())

    def floats(self, name: str) -> torch.Tensor:
        pieces = [
            blocks.dequantise(self._bytes(tensor), tensor.kind) for tensor in self._tensors[name]
        ]
        return self._in_order(name, pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1))

    def quantisation(self, name: str) -> str | None:
        kinds = [t.kind.name for t in self._tensors[name] if t.kind not in blocks.FLOAT_KINDS]
        return ", ".join(dict.fromkeys(kinds)) or None

    def quantised(self, name: str) -> Quantised | None:
        pieces = self._tensors[name]
        if len({tensor.kind for tensor in pieces}) > 1:
            return None
        data = [self._bytes(tensor) for tensor in pieces]
        joined = data[0] if len(data) == 1 else np.concatenate(data, axis=1)
        integers = blocks.integers(joined, pieces[0].kind)
        return integers and integers.rows(lambda rows: self._in_order(name, rows))

    def _bytes(self, tensor: StoredTensor) -> blocks.Bytes:
        data = self._files[tensor.file][tensor.offset : tensor.offset + tensor.nbytes]
        return np.asarray(data).reshape(*tensor.shape[:-1], -1)

    def _in_order(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        if not self._is_interleaved or not re.search(r"\.[qk]_proj\.", name):
            return rows
        return rows.unflatten(0, (-1, self._head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _joined_shape(pieces: Sequence[StoredTensor]) -> tuple[int, ...]:
    shape = pieces[0].shape
    return shape if len(pieces) == 1 else (shape[0], len(pieces) * shape[1], shape[2])
