"""A draft head's graph as it is stored: without the parts that it borrows from the target."""

import dataclasses
from dataclasses import dataclass

from edgespec.bundle.graph import Graph, check_shapes
from edgespec.bundle.ops import Embed, Head, Operator, SharedAttention
from edgespec.bundle.ops.fields import Role
from edgespec.bundle.tensors import Matrix, Tensor, borrowed

#: As the weight of an Embed or a Head: the target's own, in whichever format its bundle has.
TARGET_TABLE = Matrix(0, 0, 0, Tensor("target", "int8", (0, 0), 0))
#: The value that the target's first layers leave, in the scale of the target's graph.
TARGET_STREAM = "target.stream"


@dataclass(frozen=True)
class Program:
    operators: tuple[Operator, ...]
    #: The target's embedding and so many of its layers come first. They use the target's cache.
    target_layers: int = 0
    #: An earlier program, whose cache its own attention uses. It then only writes pending rows.
    cache_of: str | None = None

    @property
    def target_caches(self) -> int:
        """How many of the target's first caches it needs."""
        shared = (op.source + 1 for op in self.operators if isinstance(op, SharedAttention))
        return max([self.target_layers, *shared])

    def graph(self, target: Graph) -> Graph:
        """Raises ValueError if it does not fit."""
        operators = self._first_layers(target)
        lenders = {index: index for index in range(len(operators))}
        for op in self.operators:
            if isinstance(op, Embed | Head) and op.weight == TARGET_TABLE:
                at = lenders[len(operators)] = (len(target.operators) - 1) * isinstance(op, Head)
                table = target.operators[at].given(Role.MATRIX)["weight"]
                op = dataclasses.replace(op, weight=borrowed(table))
            operators.append(op)
        graph = Graph(tuple(operators), target.cache_bits, lenders)
        check_shapes(graph)
        return graph

    def _first_layers(self, target: Graph) -> list[Operator]:
        if not self.target_layers:
            return []
        last = target.stream(self.target_layers)

        def rename(value: str) -> str:
            return TARGET_STREAM if value == last else f"target.{value}"

        operators = []
        for op in target.operators[: target.layer_starts[self.target_layers]]:
            values = op.given(Role.VALUE) | {"output": op.output}
            weights = op.given(Role.MATRIX) | op.given(Role.VECTOR)
            changes = {field: rename(value) for field, value in values.items()}
            changes |= {field: borrowed(weight) for field, weight in weights.items()}
            operators.append(dataclasses.replace(op, **changes))
        return operators
