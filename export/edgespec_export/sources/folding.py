"""Moves an order or a scale of a matrix's inputs into whatever makes those inputs.

The model computes the same, and the matrix's integers can then be copied, since no operator
reorders or scales its input. What cannot be moved stays with the matrix, which is requantised.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.quantised import InputMap, Quantised

FOLDS = ("norms", "values")

_LAYER = re.compile(
    r"(model\.layers\.\d+\.)(self_attn|mlp|shared_mlp|block_sparse_moe|feed_forward)\."
)
_NORMS = {"self_attn": "input_layernorm.weight"}
_FEED_FORWARD_NORM = "post_attention_layernorm.weight"
#: For each matrix that ends a feed-forward part, those that begin it: gate and up, or both in one.
_GATE_AND_UP = {
    "down_proj": (("gate_proj", "up_proj"), ("gate_up_proj",)),
    "w2": (("w1", "w3"),),
    "output_linear": (("input_linear",),),
}
_READERS_OF_NORMS = re.compile(
    r".*\.([qkv]_proj|qkv_proj|(gate|up|gate_up)_proj|w[13]|input_linear|gate|router.*)(\.weight)?"
)


class FoldedSource(WeightSource):
    """`into` says whether the model has Llama's "norms", and its attention Llama's "values"."""

    def __init__(self, source: WeightSource, config: Any, into: Collection[str] = FOLDS) -> None:
        self._source = source
        self.shapes, self.spare = source.shapes, source.spare
        self.stored_bytes = source.stored_bytes
        self._folded: set[str] = set()
        self._row_factors: dict[str, torch.Tensor] = {}
        self._row_orders: dict[str, torch.Tensor] = {}
        readers: dict[str, list[str]] = {}
        for name in self.shapes:
            layer = _LAYER.match(name)
            if layer and _READERS_OF_NORMS.fullmatch(name) and len(self.shapes[name]) > 1:
                norm = layer[1] + _NORMS.get(layer[2], _FEED_FORWARD_NORM)
                readers.setdefault(norm, []).append(name)
            elif layer and source.input_map(name):
                if not name.endswith("o_proj.weight"):
                    self._fold_into_gate_and_up(name)
                elif "values" in into:
                    self._fold_into_values(name, config)
        for norm, names in readers.items() if "norms" in into else ():
            self._fold_into_norm(norm, names)

    def floats(self, name: str) -> torch.Tensor:
        integers = self._source.quantised(name) if name in self._folded else None
        weights = integers.floats() if integers else self._source.floats(name)
        if name in self._row_factors:
            factors = self._row_factors[name]
            weights = weights.float() * (factors if weights.ndim == 1 else factors[:, None])
        return weights[self._row_orders[name]] if name in self._row_orders else weights

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Nothing is folded into a table."""
        return self._source.rows(name, start, stop)

    def quantisation(self, name: str) -> str | None:
        return self._source.quantisation(name)

    def quantised(self, name: str) -> Quantised | None:
        integers = self._source.quantised(name)
        if integers and name in self._row_factors:
            integers = integers.times(self._row_factors[name][:, None])
        if integers and name in self._row_orders:
            integers = integers.rows(lambda rows: rows[self._row_orders[name]])
        return integers

    def input_map(self, name: str) -> InputMap:
        return InputMap() if name in self._folded else self._source.input_map(name)

    def _fold_into_norm(self, norm: str, readers: Sequence[str]) -> None:
        """The stream cannot be reordered, and all readers must want the same scales."""
        maps = [self._source.input_map(name) for name in readers]
        scales = maps[0].scales
        if scales is None or self.shapes.get(norm) != (len(scales),):
            return
        agree = (m.order is None and m.scales is not None and m.scales.equal(scales) for m in maps)
        if all(agree) and self._have_integers(readers):
            self._row_factors[norm] = scales
            self._folded.update(readers)

    def _fold_into_values(self, output: str, config: Any) -> None:
        """Attention is linear in each dimension of v, which several heads may share."""
        wanted, module = self._source.input_map(output), output.removesuffix("o_proj.weight")
        kv_heads = config.num_key_value_heads
        if wanted.order is not None or wanted.scales is None or not self._have_integers([output]):
            return
        sharing = config.num_attention_heads // kv_heads
        if len(wanted.scales) % (kv_heads * sharing):
            return
        heads = wanted.scales.reshape(kv_heads, sharing, -1)
        for values in (f"{module}v_proj", f"{module}qkv_proj"):
            if f"{values}.weight" in self.shapes and bool((heads == heads[:, :1]).all()):
                self._scale_last_rows(values, heads[:, 0].flatten())
                self._folded.add(output)

    def _fold_into_gate_and_up(self, down: str) -> None:
        """SwiGLU treats each channel alone, and is linear in up."""
        wanted = self._source.input_map(down)
        parent, _, kind = down.removesuffix(".weight").rpartition(".")
        inner = self.shapes[down][1]
        for kinds in _GATE_AND_UP.get(kind, ()):
            modules = [f"{parent}.{kind}" for kind in kinds]
            rows = [self.shapes.get(f"{module}.weight", (0,))[0] for module in modules]
            if set(rows) != {2 * inner // len(kinds)} or not self._have_integers([down]):
                continue
            if wanted.scales is not None:
                self._scale_last_rows(modules[-1], wanted.scales)
            if (order := wanted.order) is not None:
                order = order if len(kinds) == 2 else torch.cat([order, order + inner])
                for module in modules:
                    self._row_orders |= dict.fromkeys(_weight_and_bias(module), order)
            self._folded.add(down)

    def _scale_last_rows(self, module: str, factors: torch.Tensor) -> None:
        others = self.shapes[f"{module}.weight"][0] - len(factors)
        padded = torch.nn.functional.pad(factors, (others, 0), value=1)
        self._row_factors |= dict.fromkeys(_weight_and_bias(module), padded)

    def _have_integers(self, names: Sequence[str]) -> bool:
        return all(map(self._source.quantised, names))


def ends_feed_forward(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in _GATE_AND_UP


def _weight_and_bias(module: str) -> tuple[str, str]:
    return f"{module}.weight", f"{module}.bias"
