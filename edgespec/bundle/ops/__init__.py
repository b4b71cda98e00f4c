"""The operators of a graph, one to a file. docs/extending.md says how to add one."""

from edgespec.bundle.ops.base import Operator
from edgespec.bundle.ops.embed import Embed
from edgespec.bundle.ops.head import Head
from edgespec.bundle.ops.input import Input
from edgespec.bundle.ops.linear import Linear
from edgespec.bundle.ops.norm import Norm
from edgespec.bundle.ops.sparse_experts import MAX_EXPERTS, SparseExperts
from edgespec.bundle.ops.tap import Tap
from edgespec.bundle.ops.tree_attention import MAX_HEAD_DIM, TreeAttention

#: By the name that nodes, records and TensorRT's plugins give each.
OPERATORS: dict[str, type[Operator]] = {
    kind.__name__: kind
    for kind in (Embed, Input, Linear, Norm, TreeAttention, SparseExperts, Tap, Head)
}

__all__ = [
    "MAX_EXPERTS",
    "MAX_HEAD_DIM",
    "OPERATORS",
    "Embed",
    "Head",
    "Input",
    "Linear",
    "Norm",
    "Operator",
    "SparseExperts",
    "Tap",
    "TreeAttention",
]
