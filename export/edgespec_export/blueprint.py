"""A model before any weight is read: its operators, and a recipe for each of their tensors."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from edgespec.bundle.graph import Graph
from edgespec.bundle.manifest import Scales
from edgespec.bundle.ops import Operator
from edgespec.bundle.tensors import Floats, Matrix, Tensor
from edgespec_export.parts import Part
from edgespec_export.quantise import Role, Scheme, scheme_for


@dataclass(frozen=True)
class CalibrationPoint:
    """The module of the original model where a matrix's input can be seen."""

    module: str
    is_output: bool


@dataclass(frozen=True)
class MatrixRecipe:
    #: One below the other.
    parts: tuple[Part, ...]
    inputs: int
    role: Role
    point: CalibrationPoint
    #: These rows of an earlier matrix, as it was stored, add one row: their mean.
    mean_of: tuple[str, tuple[range, ...]] | None = None

    @property
    def outputs(self) -> int:
        return sum(len(part.rows) for part in self.parts) + bool(self.mean_of)


@dataclass(frozen=True)
class VectorRecipe:
    parts: tuple[Part, ...]

    @property
    def length(self) -> int:
        return sum(len(part.rows) for part in self.parts)


Recipe = MatrixRecipe | VectorRecipe | Floats


@dataclass(frozen=True)
class SmoothGroup:
    """Rows that scale some channels, and the only matrices that read those channels."""

    producers: tuple[Part, ...]
    consumers: tuple[MatrixRecipe, ...]


@dataclass
class Blueprint:
    max_context: int
    #: Their tensors have only a name, which is a key of `recipes`.
    operators: list[Operator] = field(default_factory=list)
    #: In the order of the weights file.
    recipes: dict[str, Recipe] = field(default_factory=dict)
    smooth_groups: list[SmoothGroup] = field(default_factory=list)
    #: Tensors of one value, which has become a field of an operator.
    numbers: list[Part] = field(default_factory=list)
    #: Tensors that the checkpoint may have, and that the model does not use.
    skipped: set[str] = field(default_factory=set)
    #: By the start of their names, the fields that decide whether tensors exist.
    fields_behind: dict[str, str] = field(default_factory=dict)
    scales: Scales | None = None

    @property
    def matrices(self) -> dict[str, MatrixRecipe]:
        return {n: r for n, r in self.recipes.items() if isinstance(r, MatrixRecipe)}

    @property
    def parts(self) -> list[Part]:
        made = (r for r in self.recipes.values() if isinstance(r, MatrixRecipe | VectorRecipe))
        stored = [part for recipe in made for part in recipe.parts]
        return [*stored, *(each for part in stored for each in part.operands), *self.numbers]

    @property
    def parameters(self) -> int:
        vectors = sum(r.length for r in self.recipes.values() if isinstance(r, VectorRecipe))
        return vectors + sum(
            len(part.rows) * m.inputs for m in self.matrices.values() for part in m.parts
        )

    def schemes(self, weights: str) -> dict[str, Scheme]:
        return {name: scheme_for(weights, m.role, m.inputs) for name, m in self.matrices.items()}

    def outline(self, schemes: Mapping[str, Scheme]) -> dict[str, Matrix | Tensor]:
        """The tensors with their types and shapes, but no place in a file."""
        return {name: outline_of(name, r, schemes.get(name)) for name, r in self.recipes.items()}

    def bytes(self, schemes: Mapping[str, Scheme]) -> int:
        stored = self.outline(schemes).values()
        return sum(t.nbytes for s in stored for t in (s.tensors if isinstance(s, Matrix) else [s]))

    def graph(self, stored: Mapping[str, Matrix | Tensor], weights: str) -> Graph:
        def with_tensors(op: Operator) -> Operator:
            values = {f.name: getattr(op, f.name) for f in dataclasses.fields(op)}
            named = {
                k: stored[name_of(v)] for k, v in values.items() if isinstance(v, Matrix | Tensor)
            }
            return type(op)(**(values | named))

        return Graph(tuple(map(with_tensors, self.operators)), 32 if weights == "fp32" else 16)


def outline_of(name: str, recipe: Recipe, scheme: Scheme | None) -> Matrix | Tensor:
    if isinstance(recipe, MatrixRecipe):
        assert scheme
        return scheme.outline(name, recipe.outputs, recipe.inputs)
    length = recipe.length if isinstance(recipe, VectorRecipe) else len(recipe)
    return Tensor(name, "float32", (length,), 0)


def name_of(stored: Matrix | Tensor) -> str:
    """Its recipe's."""
    return stored.values.name.removesuffix(".values") if isinstance(stored, Matrix) else stored.name
