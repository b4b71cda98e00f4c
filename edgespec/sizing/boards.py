"""Whether a model fits a Jetson's memory, and the speed that its bandwidth allows."""

from dataclasses import dataclass

from edgespec.backends.builder import Footprint
from edgespec.backends.cuda.build import gpu_footprint
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.kv_cache import kv_cache_bytes
from edgespec.backends.cuda.layout import Layout
from edgespec.backends.cuda.packing import plan_and_size_of
from edgespec.backends.cuda.tuning import usual_experts
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Head, SharedAttention, SparseExperts, TreeAttention
from edgespec.device.board import JETSONS, Jetson
from edgespec.errors import OptionError
from edgespec.selftest.timing import weight_bytes_per_step
from edgespec.sizing.head import NO_HEAD
from edgespec.sizing.memory import Memory, peak_memory

#: About what an idle JetPack holds.
SYSTEM_BYTES = 1_500_000_000


@dataclass(frozen=True)
class BoardFit:
    board: str
    is_this_machine: bool
    memory_bytes: int
    usable_bytes: int
    fits: bool
    bandwidth_bytes_per_s: float
    #: Upper bounds for plain decoding, with an empty KV cache and with a full one.
    max_tokens_per_s: float
    max_tokens_per_s_at_full_context: float


def named_jetson(name: str) -> Jetson:
    """`Orin NX 16GB` and `orin_nx_16gb` mean the same."""
    spelled = "-".join(name.lower().replace("_", " ").split()).removeprefix("jetson-")
    if spelled not in JETSONS:
        raise OptionError(f"There is no board {name!r}; choose from {', '.join(JETSONS)}.")
    return JETSONS[spelled]


class GpuEstimate:
    def __init__(
        self,
        graph: Graph,
        context: int,
        prior_bytes: int,
        head: Footprint = NO_HEAD,
        vision_bytes: int = 0,
    ) -> None:
        self._head, self._vision_bytes = head, vision_bytes
        self._graph, self._context, self._prior_bytes = graph, context, prior_bytes
        self._plan, self._packed_bytes = plan_and_size_of(graph)
        #: The weights that a greedy step of one row reads.
        self.step_bytes = self._step_bytes()

    def memory(self, gpu: Gpu) -> Memory:
        footprint = gpu_footprint(self._plan, self._packed_bytes, gpu, self._context)
        others = self._graph.vocab_size, self._prior_bytes, self._vision_bytes
        return peak_memory(footprint + self._head, *others, on_gpu=True)

    def fit(self, jetson: Jetson, is_this_machine: bool) -> BoardFit:
        plan, needed = self._plan, self.memory(Gpu.of(jetson)).memory_bytes
        usable = jetson.memory_bytes - SYSTEM_BYTES
        # A recurrent state is read and written.
        least = self.step_bytes + 2 * self._graph.state_bytes
        cache = sum(
            kv_cache_bytes(op, min(op.window or self._context, self._context), plan.cache_bits)
            for op in plan.operators
            if op.kind in (TreeAttention, SharedAttention)
        )
        return BoardFit(
            board=jetson.id,
            is_this_machine=is_this_machine,
            memory_bytes=needed,
            usable_bytes=usable,
            fits=needed <= usable,
            bandwidth_bytes_per_s=jetson.bandwidth,
            max_tokens_per_s=jetson.bandwidth / least,
            max_tokens_per_s_at_full_context=jetson.bandwidth / (least + cache),
        )

    def _step_bytes(self) -> int:
        plan, head = self._plan, self._graph.operators[-1]
        assert isinstance(head, Head)
        active = sum(usual_experts(op) for op in plan.operators if op.kind is SparseExperts)
        # The coarse head leaves out the low nibbles.
        has_planes = Layout.of(plan.operators[-1].weight).has_planes
        unread = head.weight.values.nbytes // 2 if has_planes else 0
        return weight_bytes_per_step(self._graph, active / (plan.experts or 1)) - unread
