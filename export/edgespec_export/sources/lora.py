"""A PEFT LoRA adapter, merged in float32 into the weights of any other source."""

import collections
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from edgespec.errors import ExportError
from edgespec_export.multimodal import text_name
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.floats import FloatSource
from edgespec_export.sources.quantised import InputMap, Quantised

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TENSOR = re.compile(
    r"base_model\.model\.(.+?)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|(?:base_layer\.)?(?:weight|bias))(?:\.weight)?"
)
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, train on top of a base that they altered.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# These matter only in training, or show in the adapter's tensors.
_NOT_ARITHMETIC = re.compile(
    r"auto_mapping|peft_version|inference_mode|(target|exclude)_modules|lora_dropout|lora_bias|bias"
    r"|fan_in_fan_out|layers_(to_transform|pattern)|megatron_core|eva_config|qalora_group_size"
    r"|ensure_weight_tying|runtime_config|unsloth.*|merge_weights"
)


@dataclass(frozen=True)
class LoraSettings:
    """adapter_config.json, with PEFT's names and defaults."""

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    modules_to_save: list[str] = field(default_factory=list)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def first_match(patterns: Mapping[str, Any], default: Any) -> Any:
            keys = (key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            return patterns.get(next(keys, ""), default)

        rank = first_match(self.rank_pattern, self.r)
        alpha = first_match(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_settings(fields: Mapping[str, Any]) -> LoraSettings:
    """Raises ValueError if they are malformed."""
    stated = {name: value for name, value in fields.items() if value is not None}
    settings = msgspec.convert(stated, LoraSettings)
    allowed = {
        "peft_type": ("LORA",),
        "task_type": (None, "CAUSAL_LM"),
        "init_lora_weights": _LEAVE_THE_BASE,
    }
    refused = [name for name in allowed if getattr(settings, name) not in allowed[name]] + [
        name
        for name, value in stated.items()
        if value and not hasattr(settings, name) and not _NOT_ARITHMETIC.fullmatch(name)
    ]
    if refused:
        raise ExportError(
            f"adapter_config.json sets {refused[0]} to {json.dumps(stated[refused[0]])[:80]}, "
            "which edgespec does not implement; merge the adapter with PEFT's merge_and_unload(), "
            "and export what that saves."
        )
    if min([settings.r, *settings.rank_pattern.values()]) < 1:
        raise ValueError("a rank is below 1")
    try:
        for key in (*settings.rank_pattern, *settings.alpha_pattern):
            re.compile(f"({key})")
    except re.error as error:
        raise ValueError(f"{key} is not a regular expression") from error
    return settings


@dataclass(frozen=True)
class _Update:
    """W + scale * B A. For an embedding, all of that is transposed."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    is_transposed: bool
    #: DoRA's length for each output.
    lengths: torch.Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.b.shape[0], self.a.shape[1])[:: -1 if self.is_transposed else 1]

    def mirrors(self, other: "_Update") -> bool:
        """Whether it does to an embedding what the other does to a head."""
        is_alike = self.scale == other.scale and self.lengths is None and other.lengths is None
        return is_alike and self.a.equal(other.b.T) and self.b.equal(other.a.T)

    def applied_to(self, weights: torch.Tensor) -> torch.Tensor:
        merged = weights.to(torch.float32, copy=True)
        by_output = merged.T if self.is_transposed else merged
        by_output.addmm_(self.b.float(), self.a.float(), alpha=self.scale)
        if self.lengths is not None:
            by_output *= (self.lengths.float() / by_output.norm(dim=1))[:, None]
        return merged


class Adapter:
    """An adapter's tensors, under the names of the model's that they change."""

    def __init__(self, settings: LoraSettings, tensors: Mapping[str, torch.Tensor]) -> None:
        self._settings = settings
        self.stored_bytes = FloatSource(tensors).stored_bytes
        self.updates: dict[str, _Update] = {}
        self.added_biases: dict[str, torch.Tensor] = {}
        self.replacements: dict[str, torch.Tensor] = {}
        modules: dict[str, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for name, tensor in tensors.items():
            if not (match := _TENSOR.fullmatch(name)):
                raise _unused(name)
            modules[match[1]][match[2].removeprefix("base_layer.")] = tensor
        if not modules:
            raise ExportError("The adapter holds no tensors; save it again.")
        for stored, parts in modules.items():
            if (module := text_name(stored)) is None:
                _require_untrained(stored, parts)
                continue
            self._take_update(module, parts, *self._settings.rank_and_scale(stored))
            for part, tensor in parts.items():
                if part.startswith("lora_"):
                    raise _unused(f"{module}.{part}")
                self.replacements[f"{module}.{part}"] = tensor

    @property
    def vocab_size(self) -> int | None:
        """If it brings its own embedding or head, which may have grown."""
        tables = (self.replacements.get(name) for name in (EMBEDDING, HEAD))
        return next((table.shape[0] for table in tables if table is not None and table.ndim), None)

    @property
    def changed(self) -> set[str]:
        return {*self.updates, *self.added_biases, *self.replacements}

    @property
    def unties_tables(self) -> bool:
        """PEFT's `ensure_weight_tying` saves the same change for both."""
        update, other = (self.updates.get(name) for name in (EMBEDDING, HEAD))
        if (update or other) and not (update and other and update.mirrors(other)):
            return True
        saved = {n: self.replacements[n] for n in (EMBEDDING, HEAD) if n in self.replacements}
        if len(saved) == 2:
            return not torch.equal(*saved.values())
        return any(map(self.has_own_copy, saved))

    def has_own_copy(self, name: str) -> bool:
        """PEFT loads any other saved tensor into the base, and so into its tied twin."""
        module = name.rpartition(".")[0]
        return any(module.endswith(saved) for saved in self._settings.modules_to_save)

    def _take_update(
        self, module: str, parts: dict[str, torch.Tensor], rank: int, scale: float
    ) -> None:
        is_embedding = "lora_embedding_A" in parts
        names = [f"lora_embedding_{x}" if is_embedding else f"lora_{x}.weight" for x in "AB"]
        if not parts.keys() >= set(names):
            return
        a, b = map(parts.pop, names)
        lengths = parts.pop("lora_magnitude_vector", None) if self._settings.use_dora else None
        if (a.ndim, b.ndim) != (2, 2) or (len(a), b.shape[1]) != (rank, rank):
            raise _contradiction(module, f"its rank is not {rank}")
        if self._settings.use_dora and (lengths is None or lengths.shape != (len(b),)):
            raise _contradiction(module, "use_dora calls for one length per output")
        self.updates[f"{module}.weight"] = _Update(a, b, scale, is_embedding, lengths)
        if "lora_B.bias" in parts:
            self.added_biases[f"{module}.bias"] = scale * parts.pop("lora_B.bias").float()


class LoraSource(WeightSource):
    def __init__(self, base: WeightSource, adapter: Adapter, is_tied: bool) -> None:
        self._base, self._adapter = base, adapter
        self._replacements = dict(adapter.replacements)
        self._changed = adapter.changed
        #: A tied pair is stored once, and parts where the adapter changes only one of the two.
        self._stored_as: dict[str, str] = {}
        shapes = dict(base.shapes)
        if is_tied and self._changed & {EMBEDDING, HEAD}:
            for name, twin in ((HEAD, EMBEDDING), (EMBEDDING, HEAD)):
                if name not in base.shapes and twin in base.shapes:
                    self._stored_as[name], shapes[name] = twin, shapes[twin]
                if twin in adapter.replacements and not adapter.has_own_copy(twin):
                    self._replacements.setdefault(name, adapter.replacements[twin])
                    self._changed.add(name)
        for name, tensor in self._replacements.items():
            may_grow = name in (EMBEDDING, HEAD) and name in shapes
            if may_grow and shapes[name][1:] == tensor.shape[1:]:
                shapes[name] = tuple(tensor.shape)
        changes = (self._replacements, adapter.updates, adapter.added_biases)
        for name, change in (item for mapping in changes for item in mapping.items()):
            if tuple(change.shape) != shapes.get(name):
                has = f"has it as {list(shapes[name])}" if name in shapes else "has no such tensor"
                raise ExportError(
                    f"The adapter changes {name} of shape {list(change.shape)}, but the base "
                    f"model {has}; give the model that the adapter was trained on."
                )
        self.shapes, self.spare = shapes, base.spare - self._changed
        self.stored_bytes = base.stored_bytes + adapter.stored_bytes

    def floats(self, name: str) -> torch.Tensor:
        weights = self._replacements.get(name)
        if weights is None:
            weights = self._base.floats(self._stored_as.get(name, name))
        if name in self._adapter.added_biases:
            return weights.float() + self._adapter.added_biases[name]
        update = self._adapter.updates.get(name)
        return update.applied_to(weights) if update else weights

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        is_own = name in self._changed or name in self._stored_as
        return super().rows(name, start, stop) if is_own else self._base.rows(name, start, stop)

    def quantisation(self, name: str) -> str | None:
        label = self._base.quantisation(self._stored_as.get(name, name))
        if label is None or name in self._replacements:
            return None
        return f"{label} + LoRA" if name in self._changed else label

    def quantised(self, name: str) -> Quantised | None:
        stored = self._stored_as.get(name, name)
        return None if name in self._changed else self._base.quantised(stored)

    def input_map(self, name: str) -> InputMap:
        stored = self._stored_as.get(name, name)
        return InputMap() if name in self._changed else self._base.input_map(stored)


def _require_untrained(module: str, parts: Mapping[str, torch.Tensor]) -> None:
    """Training on text leaves B at zero in a vision tower whose modules have the same names."""
    if "lora_B.weight" not in parts or parts["lora_B.weight"].any():
        raise _unused(f"{module}.{min(parts)}")


def _unused(name: str) -> ExportError:
    return ExportError(
        f"The adapter has a tensor {name} that edgespec cannot merge; merge the adapter with "
        "PEFT's merge_and_unload(), and export what that saves."
    )


def _contradiction(module: str, reason: str) -> ExportError:
    return ExportError(
        f"The adapter's tensors for {module} do not fit its adapter_config.json ({reason}); "
        "download or save the adapter again."
    )
