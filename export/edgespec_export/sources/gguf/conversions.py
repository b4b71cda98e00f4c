"""Undoes what llama.cpp's converter does to the order and the values of tensors."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from edgespec_export.sources.gguf.blocks import GROUP_SIZE
from edgespec_export.sources.quantised import Quantised

# For these, llama.cpp's RoPE turns neighbouring dimensions, so its converter interleaves q and k.
_INTERLEAVED = ("llama", "mixtral", "granite", "granitemoe", "smollm3")
# These multiply by 1 + w, and the file holds that sum.
_CENTRED_GAINS = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
_GAIN = re.compile(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$")
_BY_VALUE_HEAD = re.compile(r"linear_attn\.(in_proj_(?:qkv|z|a|b)|conv1d|A_log|dt_bias)")
_DELTA_OUTPUT = "linear_attn.out_proj.weight"


class Conversions:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._family = config, config["model_type"]

    def floats(self, name: str, stored: torch.Tensor) -> torch.Tensor:
        values = self._rows_in_order(name, stored)
        if name.endswith(_DELTA_OUTPUT):
            return self._grouped(values.T).T.contiguous()
        if name.endswith("A_log"):
            return (-values.float()).log()
        if self._family in _CENTRED_GAINS and _GAIN.search(name):
            return values.float() - 1
        return values

    def keeps_groups(self, name: str) -> bool:
        """Whether the inputs that share a scale stay together."""
        if not name.endswith(_DELTA_OUTPUT):
            return True
        return bool(self._config["linear_value_head_dim"] % GROUP_SIZE == 0)

    def integers(self, name: str, stored: Quantised) -> Quantised:
        if name.endswith(_DELTA_OUTPUT):
            # Whole groups move, so each of the arrays can be taken head by head.
            return stored.rows(lambda array: self._grouped(array.T).T.contiguous())
        return stored.rows(lambda rows: self._rows_in_order(name, rows))

    def _rows_in_order(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        config = self._config
        if self._family in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
            return rows.unflatten(0, (-1, config["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)
        if not (match := _BY_VALUE_HEAD.search(name)):
            return rows
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        first = 2 * keys if match[1] in ("in_proj_qkv", "conv1d") else 0
        return torch.cat([rows[:first], self._grouped(rows[first:])])

    def _grouped(self, rows: torch.Tensor) -> torch.Tensor:
        """The file's value heads take the key heads in turn. In the model, neighbours share one."""
        key_heads, heads = (self._config[f"linear_num_{n}_heads"] for n in ("key", "value"))
        return rows.unflatten(0, (heads // key_heads, key_heads, -1)).transpose(0, 1).flatten(0, 2)
