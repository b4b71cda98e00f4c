"""A model of transformers whose modules hold their weights, as float32, only while they run."""

import collections
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers

from edgespec_export.sources.base import WeightSource

#: From a config to a model with transformers' interface, and its parameters on the meta device.
Loader = Callable[[Any], Any]

#: Gemma 4's. As float32 it would take 10 GB, so only a text's rows are read.
PER_LAYER_TABLE = "model.embed_tokens_per_layer.weight"

_TIED = ("model.embed_tokens.weight", "lm_head.weight")
# transformers' names in memory, and the older ones under which checkpoints keep those tensors.
_STORED_NAMES = [
    (r"\.mlp\.gate\.", ".block_sparse_moe.gate."),
    (r"\.router\.weight", ".router.layer.weight"),
    (r"\.experts\.gate_up_proj", ".input_linear.weight"),
    (r"\.experts\.down_proj", ".output_linear.weight"),
]
_STORED_BY_EXPERT: dict[str, list[tuple[str, ...]]] = {
    "experts.gate_up_proj": [("", "gate_proj", "up_proj")],
    "experts.down_proj": [("", "down_proj")],
    "mlp.experts.gate_up_proj": [("block_sparse_moe.", "w1", "w3")],
    "mlp.experts.down_proj": [("block_sparse_moe.", "w2")],
}


def load_with_transformers(config: Any, auto_class: str = "AutoModelForCausalLM") -> Any:
    def to_meta(_: object, __: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    # Under torch.device("meta"), RoPE's tables would have no values either.
    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return (
            getattr(transformers, auto_class)
            .from_config(
                config,
                dtype=torch.float32,
                attn_implementation="sdpa",
                experts_implementation="eager",
                trust_remote_code=False,
            )
            .eval()
        )


def feed_from(source: WeightSource, model: Any) -> None:
    """Vectors and taps are small, and some are read without their module being run. They stay."""
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name in source.shapes:
                buffer.copy_(source.floats(name))
        if f"{prefix}.weight" == PER_LAYER_TABLE:
            module.padding_idx = None
            module.register_forward_pre_hook(functools.partial(_look_up, source))
            continue
        for name, empty in list(module.named_parameters(recurse=False)):
            read = _reader(source, f"{prefix}.{name}".lstrip("."), empty.shape)
            fill = functools.partial(_assign, name, read)
            if empty.ndim < 2 or isinstance(module, torch.nn.Conv1d):
                fill(module)
            else:
                module.register_forward_pre_hook(fill)
                module.register_forward_hook(functools.partial(_assign, name, empty.detach))


def resident_bytes(source: WeightSource) -> int:
    """Of the stored tensors, less the share of a table that is read a few rows at a time."""
    sizes = {name: math.prod(shape) for name, shape in source.shapes.items()}
    total = sum(sizes.values())
    return source.stored_bytes * (total - sizes.get(PER_LAYER_TABLE, 0)) // total


def widening_bytes(source: WeightSource) -> int:
    """Of the largest module as float32. All of a layer's experts are one."""
    sizes: collections.Counter[str] = collections.Counter()
    for name, shape in source.shapes.items():
        sizes[re.sub(r"\.(experts|input_linear|output_linear)\..*", "", name)] += math.prod(shape)
    del sizes[PER_LAYER_TABLE]
    return 4 * max(sizes.values())


def _look_up(source: WeightSource, module: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Leaves the module a table of only the tokens' rows, and gives it their places there."""
    ids, places = inputs[0].unique(return_inverse=True)
    rows = [source.rows(PER_LAYER_TABLE, id_, id_ + 1).float() for id_ in ids.tolist()]
    _assign("weight", lambda: torch.cat(rows), module)
    return places


def _assign(name: str, read: Callable[[], torch.Tensor], module: Any, *_: object) -> None:
    setattr(module, name, torch.nn.Parameter(read().float(), requires_grad=False))


def _reader(source: WeightSource, name: str, shape: torch.Size) -> Callable[[], torch.Tensor]:
    renamed = (re.sub(pattern, stored, name) for pattern, stored in _STORED_NAMES)
    for stored in (name, *renamed, *(_TIED if name in _TIED else ())):
        if stored in source.shapes:
            return functools.partial(source.floats, stored)
    for ending, forms in _STORED_BY_EXPERT.items():
        for block, *modules in forms if name.endswith(ending) else []:
            experts = f"{name.removesuffix(ending)}{block}experts"
            names = [f"{experts}.{e}.{m}.weight" for e in range(shape[0]) for m in modules]
            if source.shapes.keys() >= set(names):
                return functools.partial(_stack, source, names, shape)
    raise LookupError(f"it needs a tensor {name}")


def _stack(source: WeightSource, names: list[str], shape: torch.Size) -> torch.Tensor:
    stacked = torch.empty(shape)
    for name, place in zip(names, stacked.view(len(names), -1, shape[-1]), strict=True):
        place.copy_(source.floats(name))
    return stacked
