"""The operators of a graph. `reference.py` defines what each computes.

`input`, `residual` and `output` name float32 values of [rows, width].
"""

from dataclasses import dataclass

from edgespec.bundle.tensors import Matrix, Tensor

MAX_HEAD_DIM = 256
MAX_EXPERTS = 512
#: By bits. Each further one would need GPU kernels of its own.
EXPERT_GROUP_SIZES = {4: 64, 8: 32, 16: 32, 32: 32}


def gate_and_up_group_size(bits: int, inputs: int) -> int:
    """What export gives a dense MLP. These are half of all weights, and wide ones lose little."""
    return 128 if bits == 4 and inputs >= 2048 and inputs % 128 == 0 else EXPERT_GROUP_SIZES[bits]


@dataclass(frozen=True)
class Embed:
    """Token ids to rows of a table."""

    output: str
    weight: Matrix


@dataclass(frozen=True)
class Linear:
    """Optional RMSNorm, a matrix product, then optional bias, SwiGLU and residual.

    With SwiGLU, the first half of the matrix's outputs is the gate.
    """

    input: str
    output: str
    weight: Matrix
    norm: Tensor | None = None
    epsilon: float = 0.0
    bias: Tensor | None = None
    swiglu: bool = False
    residual: str | None = None


@dataclass(frozen=True)
class TreeAttention:
    """Optional Q/K norm, RoPE, the KV write, and attention over the context and the ancestors.

    A row of the input holds the queries, then the keys, then the values.
    """

    input: str
    output: str
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: Tensor
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0


@dataclass(frozen=True)
class SparseExperts:
    """Optional RMSNorm, a router, the weighted sum of the experts that it chose, and a residual.

    With `top_k`, the gates are the largest shares of a softmax, and `normalise_gates` makes them
    add up to 1. With 0, they are the positive logits, and it divides them by their RMS.

    `up` and `down` hold one expert after another. If `up` has twice the rows that `down` has
    inputs, an expert is gated, and its first half goes through the activation. The activation is
    SiLU, after an optional mean has been taken off and an optional RMSNorm. That mean is one more
    row of the router.
    """

    input: str
    output: str
    experts: int
    router: Matrix
    up: Matrix
    down: Matrix
    top_k: int = 0
    normalise_gates: bool = False
    gate_scales: Tensor | None = None
    activation_norm: Tensor | None = None
    norm: Tensor | None = None
    epsilon: float = 0.0
    residual: str | None = None

    @property
    def is_gated(self) -> bool:
        return self.up.outputs == 2 * self.experts * self.down.inputs

    @property
    def subtracts_mean(self) -> bool:
        return self.router.outputs > self.experts

    def expert(self, index: int) -> tuple[Matrix, Matrix]:
        """Its parts of `up` and `down`."""
        up_rows, down_rows = self.up.outputs // self.experts, self.router.inputs
        return self.up.rows(index * up_rows, up_rows), self.down.rows(index * down_rows, down_rows)


@dataclass(frozen=True)
class Head:
    """The final norm, and logits for the rows that ask."""

    input: str
    weight: Matrix
    norm: Tensor
    epsilon: float


Operator = Embed | Linear | TreeAttention | SparseExperts | Head


@dataclass(frozen=True)
class Graph:
    """Operators in the order of execution, from an Embed to a Head."""

    operators: tuple[Operator, ...]
    cache_bits: int

    @property
    def vocab_size(self) -> int:
        head = self.operators[-1]
        assert isinstance(head, Head)
        return head.weight.outputs


def values_read_by(op: Operator) -> list[str]:
    if isinstance(op, Embed):
        return []
    residual = op.residual if isinstance(op, Linear | SparseExperts) else None
    return [op.input, residual] if residual else [op.input]


def output_width(op: Operator) -> int:
    if isinstance(op, Embed):
        return op.weight.inputs
    if isinstance(op, TreeAttention):
        return op.heads * op.head_dim
    if isinstance(op, SparseExperts):
        return op.router.inputs
    return op.weight.outputs // (2 if isinstance(op, Linear) and op.swiglu else 1)


def check_graph(graph: Graph) -> None:
    """Raises ValueError unless all shapes fit together."""
    kinds = [type(op) for op in graph.operators]
    if kinds[:1] != [Embed] or kinds[-1] is not Head or kinds.count(Head) != 1:
        raise ValueError("it must start with Embed and end with Head")
    widths: dict[str | None, int] = {}
    for index, op in enumerate(graph.operators):
        if not _fits(op, widths):
            raise ValueError(f"the shapes of operator {index} do not fit")
        if not isinstance(op, Head):
            widths[op.output] = output_width(op)


def _fits(op: Operator, widths: dict[str | None, int]) -> bool:
    if isinstance(op, TreeAttention):
        return (
            0 < op.kv_heads <= op.heads
            and op.heads % op.kv_heads == 0
            and 0 < op.head_dim <= MAX_HEAD_DIM
            and op.head_dim % 2 == 0
            and widths.get(op.input) == (op.heads + 2 * op.kv_heads) * op.head_dim
            and _is_vector(op.frequencies, op.head_dim // 2)
            and _is_vector(op.query_norm, op.head_dim)
            and _is_vector(op.key_norm, op.head_dim)
        )
    if isinstance(op, SparseExperts):
        return _experts_fit(op, widths)
    if not op.weight.is_well_formed():
        return False
    if isinstance(op, Embed):
        return True
    if widths.get(op.input) != op.weight.inputs or not _is_vector(op.norm, op.weight.inputs):
        return False
    return isinstance(op, Head) or (
        _is_vector(op.bias, op.weight.outputs)
        and not (op.swiglu and op.weight.outputs % 2)
        and (op.residual is None or widths.get(op.residual) == output_width(op))
    )


def _experts_fit(op: SparseExperts, widths: dict[str | None, int]) -> bool:
    hidden, inner = op.router.inputs, op.down.inputs
    return (
        all(matrix.is_well_formed() for matrix in (op.router, op.up, op.down))
        and all(m.group_size == EXPERT_GROUP_SIZES[m.bits] for m in (op.router, op.up, op.down))
        and op.router.bits == 32
        and 0 <= op.top_k <= op.experts
        and 0 < op.experts <= MAX_EXPERTS
        and op.router.outputs - op.experts in (0, 1)
        and op.up.outputs in (op.experts * inner, 2 * op.experts * inner)
        and op.down.outputs == op.experts * hidden
        and all(widths.get(name) == hidden == op.up.inputs for name in values_read_by(op))
        and _is_vector(op.norm, hidden)
        and _is_vector(op.gate_scales, op.experts)
        and _is_vector(op.activation_norm, inner)
    )


def _is_vector(tensor: Tensor | None, length: int) -> bool:
    return tensor is None or (tensor.dtype, tensor.shape) == ("float32", (length,))
