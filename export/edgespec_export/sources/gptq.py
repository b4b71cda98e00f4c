"""GPTQ, as AutoGPTQ and GPTQModel save it."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from edgespec.errors import ExportError
from edgespec_export.sources import packed
from edgespec_export.sources.quantised import InputMap, Quantised

logger = logging.getLogger("edgespec.export")

_BITS = (2, 3, 4, 8)


class Gptq(packed.Format):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.bits = packed.require_one_of("bits", settings.get("bits"), _BITS)
        name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        self._version = packed.require_one_of(
            name, settings.get(name) or "gptq", ["gptq", "gptq_v2"]
        )
        packed.require_one_of("pack_dtype", settings.get("pack_dtype", "int32"), ["int32"])
        packed.require_unset(settings, "is_marlin_format", "rotation", "adapter")
        self._group_size = settings.get("group_size")
        self.stated_group_size = packed.stated_group_size(self._group_size)
        stem = f"gptq_model-{self.bits}bit-{self._group_size}g"
        self.file_names = (f"{stem}.safetensors", f"{stem}.bin")
        is_grouped = self._group_size != -1 and not settings.get("static_groups")
        self.has_act_order = is_grouped and bool(settings.get("desc_act"))
        self._needs_order = self.has_act_order and not settings.get("dynamic")
        self._is_symmetric = settings.get("sym") is True and not settings.get("dynamic")
        self._has_warned = False

    def read(self, module: packed.Module) -> packed.PackedMatrix | None:
        if "qweight" not in module:
            return None
        if self._needs_order and "g_idx" not in module:
            raise module.misfit("desc_act is set, but it has no g_idx")
        matrix = _Matrix(module, self._group_size, stores_one_less=self._version == "gptq")
        zeros = matrix.zeros()
        if self._is_symmetric and bool((zeros != 1 << matrix.bits - 1).all()):
            raise ExportError(
                f"The zero points of {module.name} are not those of a symmetric checkpoint in the "
                f"format {self._version}; correct sym or checkpoint_format in quantization_config."
            )
        if self._version == "gptq" and not self._has_warned and not zeros.all():
            self._has_warned = True
            logger.warning(
                "%s has a zero point of 0, which tools store differently in the format gptq, so "
                "a few weights may differ from theirs; gptq_v2 has no such doubt.",
                module.name,
            )
        return matrix


class _Matrix(packed.PackedMatrix):
    """Bits and groups come from the shapes, since `dynamic` may set them for each module."""

    def __init__(self, module: packed.Module, group_size: Any, stores_one_less: bool) -> None:
        self._scales = module.take("scales", shape=(None, None))
        groups, outputs = self._scales.shape
        self._words = module.take("qweight", (torch.int32,), (None, outputs))
        self._zeros = module.take("qzeros", (torch.int32,), (groups, None))
        fitting = [b for b in _BITS if packed.words_for(outputs, b) == self._zeros.shape[1]]
        if len(fitting) != 1:
            raise module.misfit(f"{outputs} zero points are in {self._zeros.shape[1]} words")
        self.bits = fitting[0]
        inputs = 32 * len(self._words) // self.bits
        self._group_size = module.group_size(inputs, groups, [group_size])
        self._stores_one_less = stores_one_less
        self.shape, self.label = (outputs, inputs), f"GPTQ {self.bits}-bit"
        self.input_map = InputMap(order=module.order_by_group("g_idx", inputs, self._group_size))

    def zeros(self) -> torch.Tensor:
        stored = packed.unpack_words(self._zeros, self.bits, self.shape[0]).T
        return stored + int(self._stores_one_less) & (1 << self.bits) - 1

    def unpack(self) -> Quantised:
        values = packed.unpack_words(self._words.T, self.bits, self.shape[1])
        if self.input_map.order is not None:
            values = values[:, self.input_map.order]
        scales = self._scales.T.float()
        return Quantised(self.bits, self._group_size, values, scales, self.zeros().float())
