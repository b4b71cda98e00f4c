"""A model as a list of operators."""

from dataclasses import dataclass, fields

from edgespec.bundle.ops import Embed, Head, Operator
from edgespec.bundle.tensors import Matrix, Tensor


@dataclass(frozen=True)
class Graph:
    """Operators in the order of execution, from an Embed to a Head."""

    operators: tuple[Operator, ...]
    cache_bits: int

    @property
    def vocab_size(self) -> int:
        return self.operators[-1].output_width

    @property
    def weights(self) -> set[Matrix | Tensor]:
        values = (getattr(op, field.name) for op in self.operators for field in fields(op))
        return {value for value in values if isinstance(value, Matrix | Tensor)}

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)


def check_graph(graph: Graph) -> None:
    """Raises ValueError unless all shapes fit together."""
    kinds = [type(op) for op in graph.operators]
    if kinds[:1] != [Embed] or kinds[-1] is not Head or kinds.count(Head) != 1:
        raise ValueError("it must start with Embed and end with Head")
    widths: dict[str, int] = {}
    for index, op in enumerate(graph.operators):
        if not op.fits(widths):
            raise ValueError(f"the shapes of operator {index} do not fit")
        widths[op.output] = op.output_width
