"""compressed-tensors, which LLM Compressor writes: packed integers, int8, FP8 and NVFP4."""

from collections.abc import Mapping
from typing import Any

import torch

from edgespec_export.sources import packed
from edgespec_export.sources.quantised import InputMap, Quantised, symmetric

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
)
_STRATEGIES = ("tensor", "channel", "group", "block", "tensor_group")


class CompressedTensors(packed.Format):
    """A module's own tensors say which of the config's groups it belongs to."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        packed.require_unset(settings, "transform_config")
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        packed.require_one_of("sparsity_config.format", sparsity, ["dense"])
        schemes = []
        for group in (settings.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                packed.require_one_of("format", group.get("format") or settings["format"], _FORMATS)
                packed.require_one_of("strategy", weights.get("strategy") or "tensor", _STRATEGIES)
                bits = range(2, 9) if weights.get("type", "int") == "int" else (4, 8)
                packed.require_one_of("num_bits", weights["num_bits"], bits)
                schemes.append(weights)
        self.bits = max((int(scheme["num_bits"]) for scheme in schemes), default=16)
        if schemes and all(scheme.get("type", "int") == "int" for scheme in schemes):
            sizes = (packed.stated_group_size(scheme.get("group_size")) for scheme in schemes)
            self.stated_group_size = min(sizes)
        self.has_act_order = any(s.get("actorder") in (True, "group", "dynamic") for s in schemes)
        self._needs_zeros = {scheme.get("symmetric") for scheme in schemes} == {False}
        blocks = [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]
        self._block_rows = [rows for rows, _ in blocks]
        self._group_sizes = [s.get("group_size") for s in schemes] + [size for _, size in blocks]

    def read(self, module: packed.Module) -> packed.PackedMatrix | None:
        if self._needs_zeros and "weight_scale" in module and "weight_zero_point" not in module:
            raise module.misfit("it is asymmetric, but has no weight_zero_point")
        if "weight_global_scale" in module:
            factor = 1 / module.take("weight_global_scale").float()
            return packed.Fp4Matrix(module, "weight_packed", factor)
        if "weight_packed" in module:
            return _PackedIntegers(module, self._group_sizes)
        if "weight_scale" not in module:
            return None
        matrix = packed.ScaledMatrix(module, self.bits, self._block_rows, self._group_sizes)
        if matrix.label != "FP8":
            order = module.order_by_group("weight_g_idx", matrix.shape[1], matrix.group_size)
            matrix.input_map = InputMap(order)
        return matrix


class _PackedIntegers(packed.PackedMatrix):
    def __init__(self, module: packed.Module, group_sizes: list[Any]) -> None:
        rows, inputs = module.take("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
        self._words = module.take("weight_packed", (torch.int32,), (rows, None))
        fitting = [b for b in range(2, 9) if packed.words_for(inputs, b) == self._words.shape[1]]
        if len(fitting) != 1:
            raise module.misfit(f"{inputs} inputs are in {self._words.shape[1]} words")
        self._bits = fitting[0]
        self.shape, self.label = (rows, inputs), f"int{self._bits}"
        per_tensor = "weight_scale" in module and module.tensors["weight_scale"].numel() == 1
        scales = module.take("weight_scale", shape=None if per_tensor else (rows, None))
        self._scales = scales.reshape(1, 1).expand(rows, 1) if per_tensor else scales
        groups = self._scales.shape[1]
        self._group_size = module.group_size(inputs, groups, group_sizes)
        self._zeros = None
        if "weight_zero_point" in module:
            shape = (packed.words_for(rows, self._bits), groups)
            self._zeros = module.take("weight_zero_point", (torch.int32,), shape)
        self.input_map = InputMap(module.order_by_group("weight_g_idx", inputs, self._group_size))

    def unpack(self) -> Quantised:
        rows, inputs = self.shape
        values = packed.unpack_words(self._words, self._bits, inputs)
        if self.input_map.order is not None:
            values = values[:, self.input_map.order]
        if self._zeros is None:
            return symmetric(self._bits, self._group_size, values, self._scales)
        zeros = packed.unpack_words(self._zeros.T, self._bits, rows).T.float()
        return Quantised(self._bits, self._group_size, values, self._scales.float(), zeros)
