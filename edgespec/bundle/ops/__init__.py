"""The operators of a graph, one to a file. docs/extending.md says how to add one."""

from edgespec.bundle.ops.base import Operator
from edgespec.bundle.ops.embed import Embed
from edgespec.bundle.ops.gate import Activation, Gate
from edgespec.bundle.ops.head import Head
from edgespec.bundle.ops.input import Input
from edgespec.bundle.ops.linear import Linear
from edgespec.bundle.ops.mapped_embed import MappedEmbed
from edgespec.bundle.ops.norm import Norm
from edgespec.bundle.ops.shared_attention import SharedAttention
from edgespec.bundle.ops.sparse_experts import MAX_EXPERTS, SparseExperts
from edgespec.bundle.ops.tap import Tap
from edgespec.bundle.ops.tree_attention import MAX_HEAD_DIM, TreeAttention
from edgespec.bundle.ops.tree_convolution import TreeConvolution
from edgespec.bundle.ops.tree_delta_net import TreeDeltaNet

#: By the name that nodes, records and TensorRT's plugins give each.
OPERATORS: dict[str, type[Operator]] = {
    kind.__name__: kind
    for kind in (
        *(Embed, MappedEmbed, Input, Linear, Norm, Gate, SparseExperts, Tap, Head),
        *(TreeAttention, SharedAttention, TreeConvolution, TreeDeltaNet),
    )
}

__all__ = [
    "MAX_EXPERTS",
    "MAX_HEAD_DIM",
    "OPERATORS",
    "Activation",
    "Embed",
    "Gate",
    "Head",
    "Input",
    "Linear",
    "MappedEmbed",
    "Norm",
    "Operator",
    "SharedAttention",
    "SparseExperts",
    "Tap",
    "TreeAttention",
    "TreeConvolution",
    "TreeDeltaNet",
]
