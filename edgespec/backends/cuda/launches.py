"""The launches of each operator. The cuda backend and the TensorRT plugins both make these."""

from edgespec.backends.cuda.attention_launches import attention_launches
from edgespec.backends.cuda.expert_launches import expert_launches
from edgespec.backends.cuda.handover import Link
from edgespec.backends.cuda.launcher import Launcher
from edgespec.backends.cuda.linear_launches import embed_launches, head_launches, linear_launches
from edgespec.backends.cuda.operands import Operands, StepShape
from edgespec.native import binding
from edgespec.native.binding import OperatorRecord

_BY_KIND = {
    binding.EMBED: embed_launches,
    binding.LINEAR: linear_launches,
    binding.TREE_ATTENTION: attention_launches,
    binding.SPARSE_EXPERTS: expert_launches,
    binding.HEAD: head_launches,
}


class OperatorLaunches:
    """`launches` in order, and the `scratch_bytes` that they use."""

    def __init__(self, op: OperatorRecord, at: Operands, link: Link, shape: StepShape) -> None:
        here = Launcher(op, at, link, shape)
        self.launches = list(_BY_KIND[op.kind](here))
        self.scratch_bytes = here.scratch.used_bytes
