"""What the formats in safetensors share: a module's matrix is spread over several tensors."""

import collections
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from edgespec.errors import ExportError
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.floats import FLOAT_TYPES, FloatSource
from edgespec_export.sources.folding import ends_feed_forward
from edgespec_export.sources.quantised import InputMap, Quantised

# The bundle rounds activations and the KV cache in its own way.
_ACTIVATION_SCALES = frozenset(
    {"input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point"}
    | {f"{letter}_{kind}" for letter in "qkv" for kind in ("scale", "zero_point")}
    | {"kv_scale", "k_bias", "v_bias"}
)
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Module:
    """One module's tensors. Those that its format does not take are left for the model."""

    def __init__(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        self.name = name
        self.tensors = tensors

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def take(
        self,
        part: str,
        types: Collection[torch.dtype] = FLOAT_TYPES,
        shape: tuple[int | None, ...] | None = None,
    ) -> torch.Tensor:
        """None in `shape` stands for any length."""
        if part not in self.tensors:
            raise ExportError(
                f"The checkpoint has no tensor {self.name}.{part}, which its quantisation calls "
                "for; download or save the checkpoint again."
            )
        tensor = self.tensors.pop(part)
        fits = shape is None or (
            len(shape) == tensor.ndim
            and all(wanted in (None, n) for wanted, n in zip(shape, tensor.shape, strict=True))
        )
        if not fits or tensor.dtype not in types or not tensor.numel():
            raise self.misfit(f"{part} is {tensor.dtype} {list(tensor.shape)}")
        return tensor

    def misfit(self, reason: str) -> ExportError:
        return ExportError(
            f"The tensors of {self.name} do not fit the checkpoint's quantisation ({reason}); "
            "correct quantization_config, or download the checkpoint again."
        )

    def group_size(self, inputs: int, groups: int, stated: Collection[Any] = ()) -> int:
        """A stated size matters only where a row's last group is short."""
        for size in (*stated, inputs // groups):
            if type(size) is int and size > 0 and -(-inputs // size) == groups:
                return size
        raise self.misfit(f"{inputs} inputs are in {groups} groups")

    def order_by_group(self, part: str, inputs: int, group_size: int) -> torch.Tensor | None:
        """Act-order scatters a group over the row. Sorting the inputs makes it whole again."""
        if part not in self:
            return None
        groups = self.take(part, (torch.int32, torch.int64), (inputs,)).long()
        in_order = torch.arange(inputs) // group_size
        if torch.equal(groups, in_order) or bool((groups == -1).all()):
            return None
        ordered, order = groups.sort(stable=True)
        if not torch.equal(ordered, in_order):
            raise self.misfit(f"{part} does not give each group {group_size} inputs")
        return order


class PackedMatrix(ABC):
    """Takes and checks a module's tensors when it is made, and unpacks them only on demand."""

    label: str
    shape: tuple[int, int]
    input_map = InputMap()

    @abstractmethod
    def unpack(self) -> Quantised | torch.Tensor:
        """Floats, if the stored numbers are not integers."""


class Format(ABC):
    """Checks the settings when it is made, which is before any weights are downloaded."""

    #: Of most weights.
    bits: int
    #: None if they are floats.
    stated_group_size: int | None = None
    has_act_order = False
    #: What its tool may call the weights, besides transformers' names.
    file_names: tuple[str, ...] = ()

    def is_likely_copied(self, name: str) -> bool:
        """Of a matrix in a layer. Only the order of an MLP's last one can be folded away."""
        return not self.has_act_order or ends_feed_forward(name)

    @abstractmethod
    def read(self, module: Module) -> PackedMatrix | None:
        """None if that module is not quantised."""


class PackedSource(WeightSource):
    def __init__(self, tensors: Mapping[str, torch.Tensor], packing: Format) -> None:
        modules: dict[str, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for name, tensor in tensors.items():
            module, _, part = name.rpartition(".")
            if part not in _ACTIVATION_SCALES:
                modules[module][part] = tensor
        found = {f"{name}.weight": packing.read(Module(name, t)) for name, t in modules.items()}
        self._matrices = {name: matrix for name, matrix in found.items() if matrix}
        left = {f"{name}.{part}": t for name in modules for part, t in modules[name].items()}
        if twice := left.keys() & self._matrices.keys():
            raise ExportError(
                f"The checkpoint holds {min(twice)} both quantised and as floats; "
                "download or save the checkpoint again."
            )
        self._floats = FloatSource(left)
        self.shapes = {**self._floats.shapes, **{n: m.shape for n, m in self._matrices.items()}}
        self.stored_bytes = sum(tensor.nbytes for tensor in tensors.values())
        # AutoGPTQ gives every module a bias.
        self.spare = frozenset(n for n in left if n.endswith(".bias") and not left[n].any())

    def floats(self, name: str) -> torch.Tensor:
        if name not in self._matrices:
            return self._floats.floats(name)
        unpacked = self._matrices[name].unpack()
        weights = unpacked.floats() if isinstance(unpacked, Quantised) else unpacked
        return self.input_map(name).absorbed_by(weights)

    def quantisation(self, name: str) -> str | None:
        return self._matrices[name].label if name in self._matrices else None

    def quantised(self, name: str) -> Quantised | None:
        unpacked = self._matrices[name].unpack() if name in self._matrices else None
        return unpacked if isinstance(unpacked, Quantised) else None

    def input_map(self, name: str) -> InputMap:
        return self._matrices[name].input_map if name in self._matrices else InputMap()


def unsupported(setting: str, value: object, implemented: Collection[object] = ()) -> ExportError:
    only = f" (only {', '.join(map(str, implemented))})" if implemented else ""
    return ExportError(
        f"The checkpoint's quantisation sets {setting} to {json.dumps(value)[:80]}, which edgespec "
        f"does not implement{only}; export the model's float checkpoint, or another quantisation."
    )


def require_one_of(setting: str, value: Any, implemented: Collection[object]) -> Any:
    """Tools differ in case. Returns the value as `implemented` spells it."""
    for known in implemented:
        if str(known).lower() == str(value).lower():
            return known
    raise unsupported(setting, value, implemented)


def stated_group_size(value: object) -> int:
    """Tools write -1, or nothing, where a whole row is one group."""
    return value if type(value) is int and value > 0 else sys.maxsize


def require_unset(settings: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise unsupported(name, settings[name])


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Each row of int32 as a stream of bits, lowest first, cut into `count` numbers."""
    octets = words.contiguous().flatten().view(torch.uint8).reshape(len(words), -1)
    if 8 % bits == 0:
        fields = [octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(1)[:, :count]
    stream = np.unpackbits(octets.numpy(), axis=1, count=count * bits, bitorder="little")
    numbers = np.packbits(stream.reshape(len(words), count, bits), axis=2, bitorder="little")
    return torch.from_numpy(numbers[..., 0])


class ScaledMatrix(PackedMatrix):
    """int8 or FP8, a byte each, with a scale per tensor, row, group or block."""

    def __init__(
        self,
        module: Module,
        bits: int = 8,
        rows: Collection[Any] = (),
        inputs: Collection[Any] = (),
    ) -> None:
        """`rows` and `inputs` are the sizes of a block that the settings state."""
        self._bits = bits
        self._weight = module.take("weight", (torch.int8, torch.float8_e4m3fn), (None, None))
        self.shape = (self._weight.shape[0], self._weight.shape[1])
        self.label = f"int{bits}" if self._weight.dtype == torch.int8 else "FP8"
        scales = module.take("weight_scale")
        self._scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
        self._block_rows = module.group_size(self.shape[0], len(self._scales), [1, *rows])
        self.group_size = module.group_size(self.shape[1], self._scales.shape[1], inputs)
        if self._block_rows not in (1, self.shape[0], *rows) or (
            self.group_size not in (self.shape[1], *inputs)
        ):
            raise module.misfit(f"weight_scale is {list(scales.shape)}")
        self._zeros = torch.zeros(()).expand(self._scales.shape)
        if "weight_zero_point" in module:
            zeros = module.take("weight_zero_point", (self._weight.dtype,), tuple(scales.shape))
            self._zeros = zeros.reshape(self._scales.shape)

    def unpack(self) -> Quantised | torch.Tensor:
        rows, inputs = self.shape
        scales, zeros = (
            per_block.float().repeat_interleave(self._block_rows, 0)[:rows]
            for per_block in (self._scales, self._zeros)
        )
        if self._weight.dtype != torch.int8:
            groups = torch.arange(inputs) // self.group_size
            return self._weight.float().sub_(zeros[:, groups]).mul_(scales[:, groups])
        middle = 1 << self._bits - 1
        values = self._weight.view(torch.uint8) + middle
        if self.input_map.order is not None:
            values = values[:, self.input_map.order]
        return Quantised(self._bits, self.group_size, values, scales, zeros + middle)


class Fp4Matrix(PackedMatrix):
    """NVFP4: E2M1 floats, an FP8 scale for each 16 of them, and one more factor for all."""

    label = "NVFP4"

    def __init__(self, module: Module, part: str, factor: torch.Tensor) -> None:
        self._pairs = module.take(part, (torch.uint8,), (None, None))
        self.shape = rows, inputs = self._pairs.shape[0], 2 * self._pairs.shape[1]
        if inputs % 16 or factor.numel() != 1:
            raise module.misfit(f"{inputs} inputs have {factor.numel()} global scales")
        self._scales = module.take("weight_scale", (torch.float8_e4m3fn,), (rows, inputs // 16))
        self._factor = factor.reshape(())

    def unpack(self) -> torch.Tensor:
        table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)])
        nibbles = torch.stack([self._pairs & 15, self._pairs >> 4], -1)
        groups = table[nibbles.int()].reshape(*self._scales.shape, 16)
        return groups.mul_((self._scales.float() * self._factor)[..., None]).flatten(1)
