"""A model as a list of operators."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

from edgespec.bundle.ops import (
    Embed,
    Head,
    MappedEmbed,
    Operator,
    SharedAttention,
    Tap,
    TreeAttention,
)
from edgespec.bundle.tensors import Matrix, Tensor, is_borrowed


@dataclass(frozen=True)
class Graph:
    """Operators in the order of execution. A model's go from an Embed to a Head.

    A draft head's program may lack either: one without a Head only fills a cache.
    """

    operators: tuple[Operator, ...]
    cache_bits: int
    #: For each operator that has borrowed weights, the index of the target's that lends them.
    lenders: Mapping[int, int] = field(default_factory=dict)

    @property
    def vocab_size(self) -> int:
        """Of its logits. 0 if it has none."""
        return self.operators[-1].output_width if isinstance(self.operators[-1], Head) else 0

    @property
    def weights(self) -> set[Matrix | Tensor]:
        values = (getattr(op, each.name) for op in self.operators for each in fields(op))
        return {value for value in values if isinstance(value, Matrix | Tensor)}

    @property
    def weight_bytes(self) -> int:
        """Without those that it borrows."""
        return sum(weight.nbytes for weight in self.weights if not is_borrowed(weight))

    @property
    def recurrent(self) -> list[Operator]:
        return [op for op in self.operators if op.is_recurrent]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.recurrent)

    @property
    def state_bytes(self) -> int:
        """Of its recurrent state, which is float32."""
        return sum(4 * math.prod(map(int, op.cache_type(32)[1])) for op in self.recurrent)

    @property
    def layer_starts(self) -> list[int]:
        return layer_starts([type(op) for op in self.operators])

    def stream(self, layer: int) -> str:
        """The residual stream as it enters a layer or, after the last, the Head."""
        return self.operators[self.layer_starts[layer]].reads[0]

    def with_taps(self, taps: "Taps") -> "Graph":
        operators = list(self.operators)
        for at, reader, column in taps.places([type(op) for op in operators]):
            operators.insert(at, Tap(self.operators[reader].reads[0], column, taps.scale))
        return replace(self, operators=tuple(operators))


@dataclass(frozen=True)
class Taps:
    """The residual streams that a model leaves in the buffer of hidden states, side by side."""

    #: Each is the stream entering that layer. The count of layers stands for the last's output.
    layers: tuple[int, ...] = ()
    hidden_size: int = 0
    #: Undoes what export did to the stream.
    scale: float = 1.0
    #: The buffer's columns after them, in which a head keeps states of its own.
    spare_width: int = 0

    @property
    def width(self) -> int:
        return len(self.layers) * self.hidden_size + self.spare_width

    def places(self, kinds: Sequence[type[Operator]]) -> list[tuple[int, int, int]]:
        """Where to insert each Tap, which operator has its value as `input`, and its column.

        The last comes first, so that inserting moves no other place. A Tap follows that operator
        where it can, since a GPU hands a value straight to the next matrix multiplication.
        """
        starts = layer_starts(kinds)
        readers = [(starts[layer], i * self.hidden_size) for i, layer in enumerate(self.layers)]
        places = [(min(at + 1, len(kinds) - 1), at, column) for at, column in readers]
        return sorted(places, reverse=True)


NO_TAPS = Taps()


def layer_starts(kinds: Sequence[type[Operator]]) -> list[int]:
    """The index of each layer's first operator; then of the Head."""
    return [*(at - 1 for at, kind in enumerate(kinds) if kind.marks_layer), len(kinds) - 1]


def check_graph(graph: Graph) -> None:
    """Raises ValueError unless it is a whole model, and all shapes fit together."""
    kinds = [type(op) for op in graph.operators]
    if kinds[:1] != [Embed] or kinds[-1] is not Head:
        raise ValueError("it must start with Embed and end with Head")
    if kinds.count(MappedEmbed) > 1:
        raise ValueError("it may have only one MappedEmbed")
    if any(isinstance(op, SharedAttention) and op.past_only for op in graph.operators):
        raise ValueError("only a draft head has attention that is `past_only`")
    check_shapes(graph)


def check_shapes(graph: Graph) -> None:
    if not graph.operators or any(isinstance(op, Head) for op in graph.operators[:-1]):
        raise ValueError("it must have operators, and a Head only as the last")
    if len({op.shifts for op in graph.operators if isinstance(op, TreeAttention)} - {None}) > 1:
        raise ValueError("all attention must have the same `shifts`")
    widths: dict[str, int] = {}
    caches: list[tuple[int, int]] = []
    for index, op in enumerate(graph.operators):
        if not op.fits(widths):
            raise ValueError(f"the shapes of operator {index} do not fit")
        if isinstance(op, TreeAttention):
            caches.append((op.kv_heads, op.head_dim))
        elif isinstance(op, SharedAttention) and not op.past_only:
            source = caches[op.source : op.source + 1]
            if source != [(op.kv_heads, op.head_dim)]:
                raise ValueError(f"operator {index} does not fit the cache that it reads")
        widths[op.output] = op.output_width
