"""What a family writes its model on. Nothing is computed here: the result is a blueprint."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from edgespec.bundle.ops import Operator
from edgespec.bundle.tensors import Floats, Matrix, Tensor
from edgespec_export.blueprint import (
    Blueprint,
    CalibrationPoint,
    MatrixRecipe,
    Recipe,
    SmoothGroup,
    VectorRecipe,
    name_of,
)
from edgespec_export.parts import Part, Size
from edgespec_export.quantise import FLOAT32, Role
from edgespec_export.refusals import Spelling, not_finite, refusal, require_count
from edgespec_export.sources.base import WeightSource

_MOST_TOKENS = 2**31 - 1
_LAYER_TYPES = ("attention", "full_attention", "sliding_attention")


class Builder:
    """`vocab_size` leaves out the rows that only pad the model's vocabulary.

    Without a `source`, the checkpoint is taken to have the family's usual form.
    """

    def __init__(
        self,
        config: Any,
        vocab_size: int,
        source: WeightSource | None,
        prefix: str,
        spell: Spelling,
    ) -> None:
        self.config, self.vocab_size, self.prefix, self.spell = config, vocab_size, prefix, spell
        self._source = source
        self.blueprint = Blueprint(config.max_position_embeddings)
        self.hidden = self.size("hidden_size")
        #: Whether the checkpoint holds each gain less one.
        self.has_centred_gains = False

    def size(self, field: str) -> Size:
        return Size(getattr(self.config, field), field)

    def count(self, field: str, most: int | None = None) -> Size:
        """A size that only some families have, and that is not checked yet."""
        return Size(require_count(field, getattr(self.config, field), most), field)

    def gain(self, norm: str, size: Size | None = None) -> Part:
        part = Part.whole(f"{norm}.weight", size or self.hidden)
        return part.through(_plus_one) if self.has_centred_gains else part

    def number(self, name: str) -> float:
        """A tensor of one value. It is 1 until the weights are known to have it."""
        self.blueprint.numbers.append(Part.whole(name, Size(1, "model_type")))
        if self._source is None or self._source.shapes.get(name) != (1,):
            return 1.0
        if not math.isfinite(value := float(self._source.floats(name))):
            raise not_finite(name)
        return value

    def layers(self, types: Collection[str] = _LAYER_TYPES) -> Iterator["Layer"]:
        given = getattr(self.config, "layer_types", None) or []
        if not all(kind in types for kind in given):
            raise refusal("layer_types", given, f"only {', '.join(types)} are implemented")
        if given and len(given) < self.config.num_hidden_layers:
            raise refusal("layer_types", given, "it must list every layer")
        self.explain(f"{self.prefix}layers.", "num_hidden_layers")
        for index in range(self.config.num_hidden_layers):
            layer = Layer(self, index, f"{self.prefix}layers.{index}.")
            self.explain(layer.prefix, "num_hidden_layers or model_type")
            yield layer

    def has(self, name: str) -> bool:
        return self._source is not None and name in self._source.shapes

    def are_equal(self, name: str, other: str) -> bool:
        assert self._source
        return bool(torch.equal(self._source.floats(name), self._source.floats(other)))

    def skip(self, name: str) -> None:
        self.blueprint.skipped.add(name)

    def explain(self, start: str, fields: str) -> None:
        """Names the fields at fault if a tensor whose name has this start is missing or unused."""
        self.blueprint.fields_behind[start] = fields

    def add(self, *operators: Operator) -> None:
        self.blueprint.operators += operators

    def matrix(
        self,
        name: str,
        parts: Sequence[Part],
        role: Role = "other",
        after: Part | None = None,
        inputs: int | None = None,
        mean_of: tuple[Matrix, Sequence[range]] | None = None,
    ) -> Matrix:
        """`after` is the gain of the norm that it reads. `inputs` is needed only with a view."""
        recipe = MatrixRecipe(
            tuple(parts),
            inputs or parts[0].shape[-1],
            role,
            CalibrationPoint((after or parts[0]).module, is_output=after is not None),
            mean_of and (name_of(mean_of[0]), tuple(mean_of[1])),
        )
        self._record(name, recipe)
        return FLOAT32.outline(name, recipe.outputs, recipe.inputs)

    def vector(self, name: str, *parts: Part) -> Tensor:
        recipe = VectorRecipe(parts)
        self._record(name, recipe)
        return Tensor(name, "float32", (recipe.length,), 0)

    def constant(self, name: str, values: Floats) -> Tensor:
        self._record(name, values)
        return Tensor(name, "float32", values.shape, 0)

    def smooth(self, producers: Sequence[Part], consumers: Sequence[Matrix]) -> None:
        """Lets SmoothQuant divide these rows, and multiply the inputs of these matrices."""
        recipes = [self.blueprint.recipes[name_of(matrix)] for matrix in consumers]
        matrices = tuple(recipe for recipe in recipes if isinstance(recipe, MatrixRecipe))
        self.blueprint.smooth_groups.append(SmoothGroup(tuple(producers), matrices))

    def extend_context(self, tokens: float) -> None:
        self.blueprint.max_context = int(max(self.blueprint.max_context, min(tokens, _MOST_TOKENS)))

    def limit_context(self, tokens: int | None) -> None:
        self.blueprint.max_context = int(min(self.blueprint.max_context, tokens or math.inf))

    def _record(self, name: str, recipe: Recipe) -> None:
        assert name not in self.blueprint.recipes, name
        self.blueprint.recipes[name] = recipe


@dataclass(frozen=True)
class Layer:
    model: Builder
    index: int
    prefix: str

    @property
    def kind(self) -> str | None:
        """Its entry in `layer_types`, if the config has that."""
        types = getattr(self.model.config, "layer_types", None)
        return types[self.index] if types else None

    def name(self, kind: str) -> str:
        """Of a value or a tensor in the bundle."""
        return f"{self.index}.{kind}"

    def weight(self, module: str, *sizes: Size) -> Part:
        return Part.whole(f"{self.prefix}{module}.weight", *sizes)

    def gain(self, norm: str, size: Size | None = None) -> Part:
        return self.model.gain(self.prefix + norm, size)

    def explain(self, start: str, fields: str) -> None:
        self.model.explain(self.prefix + start, fields)

    def bias(self, kind: str, parts: Sequence[Part], present: bool, field: str) -> Tensor | None:
        biases = [part.bias for part in parts]
        for bias in biases:
            self.model.explain(bias.name, field)
        return self.model.vector(self.name(f"{kind}.bias"), *biases) if present else None


def _plus_one(stored: torch.Tensor) -> torch.Tensor:
    return stored + 1
