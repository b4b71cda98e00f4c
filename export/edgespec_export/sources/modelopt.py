"""NVIDIA Model Optimizer's Hugging Face checkpoints: AWQ, int8, FP8 and NVFP4."""

from collections.abc import Mapping
from typing import Any

import torch

from edgespec_export.sources import packed
from edgespec_export.sources.quantised import InputMap, Quantised, symmetric

_FP4 = ("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4")
_BYTES = ("W8A16", "W8A8_SQ_PER_CHANNEL", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


class ModelOpt(packed.Format):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._algorithm = packed.require_one_of(
            "quant_algo", settings.get("quant_algo"), ("W4A16_AWQ", *_BYTES, *_FP4)
        )
        self.bits = 8 if self._algorithm in _BYTES else 4
        if self._algorithm == "W4A16_AWQ":
            self.stated_group_size = packed.stated_group_size(settings.get("group_size"))

    def is_likely_copied(self, name: str) -> bool:
        """Heads that share their values seldom share their input scales."""
        return not name.endswith("o_proj.weight")

    def read(self, module: packed.Module) -> packed.PackedMatrix | None:
        if "weight_scale" not in module:
            return None
        matrix: packed.PackedMatrix
        if self._algorithm in _FP4:
            matrix = packed.Fp4Matrix(module, "weight", module.take("weight_scale_2").float())
        else:
            matrix = packed.ScaledMatrix(module) if self.bits == 8 else _AwqMatrix(module)
        if "pre_quant_scale" in module:
            scales = module.take("pre_quant_scale", shape=(matrix.shape[1],))
            matrix.input_map = InputMap(scales=scales.float())
        return matrix


class _AwqMatrix(packed.PackedMatrix):
    """A byte holds two outputs, the even one low, in two's complement."""

    label = "AWQ"

    def __init__(self, module: packed.Module) -> None:
        self._pairs = module.take("weight", (torch.uint8, torch.int8), (None, None))
        self.shape = rows, inputs = 2 * self._pairs.shape[0], self._pairs.shape[1]
        self._scales = module.take("weight_scale", shape=(rows, None))
        self._group_size = module.group_size(inputs, self._scales.shape[1])

    def unpack(self) -> Quantised:
        pairs = self._pairs.view(torch.uint8) ^ 0x88
        values = torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1)
        return symmetric(4, self._group_size, values, self._scales)
