"""AutoAWQ's GEMM format. Its channel scales are already folded into the norms and the matrices."""

from collections.abc import Mapping
from typing import Any

import torch

from edgespec_export.sources import packed
from edgespec_export.sources.quantised import Quantised

# A word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5, 7.
_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(packed.Format):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.bits = packed.require_one_of("bits", settings.get("bits", settings.get("w_bit")), [4])
        for name in ("version", "format", "checkpoint_format"):
            packed.require_one_of(name, settings.get(name) or "gemm", ["gemm"])
        packed.require_one_of("zero_point", settings.get("zero_point", True), [True])
        size = settings.get("group_size", settings.get("q_group_size"))
        self.stated_group_size = packed.stated_group_size(size)
        if settings.get("backend") == "llm-awq":
            raise packed.unsupported("backend", settings["backend"])

    def read(self, module: packed.Module) -> packed.PackedMatrix | None:
        return _Matrix(module) if "qweight" in module else None


class _Matrix(packed.PackedMatrix):
    label = "AWQ"

    def __init__(self, module: packed.Module) -> None:
        self._words = module.take("qweight", (torch.int32,), (None, None))
        inputs, words = self._words.shape
        self._scales = module.take("scales", shape=(None, 8 * words))
        self._zeros = module.take("qzeros", (torch.int32,), (len(self._scales), words))
        self._group_size = module.group_size(inputs, len(self._scales))
        self.shape = (8 * words, inputs)

    def unpack(self) -> Quantised:
        values, zeros = _by_output(self._words), _by_output(self._zeros)
        return Quantised(4, self._group_size, values, self._scales.T.float(), zeros.float())


def _by_output(words: torch.Tensor) -> torch.Tensor:
    nibbles = packed.unpack_words(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
    return nibbles[..., _NIBBLE_OF_OUTPUT].flatten(1).T.contiguous()
