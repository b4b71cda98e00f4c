"""How work is cut into thread blocks. Only a split along K moves bits, and it ignores the rows.

The defaults are reasoned, not measured. `edgespec tune` measures the alternatives.
"""

from dataclasses import dataclass, replace

from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.layout import SPAN, TILE_OUTPUTS, Layout, divide_up
from edgespec.backends.record import Record
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS

#: Each has a CUDA graph. The last is for prefill, where blocks past the real rows end at once.
STEP_ROWS = (1, 8, 16, 32, 64, MAX_CHUNK_ROWS)
#: These get one only where tuning shows that it pays.
OPTIONAL_STEP_ROWS = (24, 48)
STAGES = range(2, 7)

BLOCK_TILES = SPAN // TILE_OUTPUTS
_RING_AT = 384
_ROWS_WITH_A_CHOICE_OF_TILES = (8, 16, 32)
_SPLIT_OVERHEAD_CHUNKS = 1.0
_MERGE_CHUNKS = 2.0
_MOST_MERGED_BLOCKS = 1024
_MOST_EXPERT_RANGES = 8


@dataclass(frozen=True)
class StepTuning:
    """The choices for one graph. None of them moves a bit."""

    #: Of a product's ring, as far as two blocks fit a multiprocessor.
    stages: int
    warp_tiles: int
    #: Whether a kernel converts its results for the next operator, which saves a launch.
    hands_over: bool = True
    #: How much of L2 a product may fill while the previous kernel ends.
    prefetch_share: float = 0.125
    #: Of attention, per multiprocessor.
    attention_blocks: int = 2
    overlaps: bool = True

    @staticmethod
    def default(rows: int) -> "StepTuning":
        return StepTuning(stages=4, warp_tiles=default_warp_tiles(rows))


@dataclass(frozen=True)
class Tuning:
    #: By the rows of each graph.
    steps: dict[int, StepTuning]
    prefill_rows: int
    #: How long the host polls a step before it sleeps.
    spin_s: float
    #: Products are split as if for so many. This alone moves bits.
    split_multiprocessors: int

    @staticmethod
    def default(gpu: Gpu, has_experts: bool) -> "Tuning":
        # Every block reads all rows of a chunk, so they should stay in L2. With experts, it
        # matters more that each is read for many rows.
        is_roomy = has_experts or gpu.l2_bytes > 8 << 20
        steps = {rows: StepTuning.default(rows) for rows in STEP_ROWS}
        chunk = MAX_CHUNK_ROWS if is_roomy else MAX_CHUNK_ROWS // 2
        return Tuning(steps, chunk, 0.0, gpu.module_multiprocessors)

    def graph_for(self, rows: int) -> int:
        return min(size for size in self.steps if size >= rows)

    def with_step(self, rows: int, step: StepTuning) -> "Tuning":
        return replace(self, steps=dict(sorted((self.steps | {rows: step}).items())))


def default_warp_tiles(rows: int) -> int:
    return 1 if rows <= 16 else 2


def fit_ring(gpu: Gpu, stages: int, stage_bytes: int, other_bytes: int) -> tuple[int, int]:
    """The stages, and the block's shared memory: for two blocks per SM, or else for one."""
    for blocks in (2, 1):
        fitting = min(stages, (gpu.block_shared_bytes(blocks) - other_bytes) // stage_bytes)
        if fitting >= STAGES.start:
            break
    return fitting, other_bytes + fitting * stage_bytes


@dataclass(frozen=True)
class ProductVariant:
    """One instance of `linear`, `head` or `multiply_experts`."""

    kernel: str
    rows: int
    threads: int
    shared_bytes: int

    @staticmethod
    def of(name: str, layout: Layout, rows: int, gpu: Gpu, step: StepTuning) -> "ProductVariant":
        """Only `linear` has every variant, since it takes most of a step."""
        rows, warp_tiles = min(max(rows, 8), MAX_TREE_ROWS), step.warp_tiles
        if name != "linear":
            rows = 1 << (rows - 1).bit_length()
        if name != "linear" or rows not in _ROWS_WITH_A_CHOICE_OF_TILES:
            warp_tiles = default_warp_tiles(rows)
        stage_bytes = BLOCK_TILES * layout.record_bytes + rows * layout.row_record_bytes
        stages, shared_bytes = fit_ring(gpu, step.stages, stage_bytes, _RING_AT)
        kernel = f"{name}<{layout.bits}, {layout.group_size}, {rows}, {warp_tiles}, {stages}>"
        return ProductVariant(kernel, rows, BLOCK_TILES // warp_tiles * 32, shared_bytes)


def count_splits(layout: Layout, multiprocessors: int) -> int:
    """The split of the inputs at which the busiest multiprocessor has the least to do."""

    def cost(splits: int) -> float:
        blocks_per_multiprocessor = divide_up(layout.spans * splits, multiprocessors)
        per_block = divide_up(layout.chunks, splits) + _SPLIT_OVERHEAD_CHUNKS
        return max(blocks_per_multiprocessor, 2) * per_block + _MERGE_CHUNKS * (splits > 1)

    most = min(layout.chunks, divide_up(4 * multiprocessors, layout.spans), 16)
    return min(range(1, most + 1), key=cost)


def usual_experts(op: Record) -> int:
    """Of one row. DECO is trained to choose a fifth."""
    return int(op.top_k or divide_up(op.experts, 5))


def expert_splits(layout: Layout, op: Record, multiprocessors: int) -> int:
    """For one row's experts, as far as the partial sums of a whole chunk stay small."""
    of_one_row = replace(layout, outputs=usual_experts(op) * layout.spans * SPAN)
    most_tiles = op.experts + (op.top_k or op.experts) * MAX_CHUNK_ROWS // MAX_TREE_ROWS
    affordable = max(1, _MOST_MERGED_BLOCKS // (int(most_tiles) * layout.spans))
    return min(count_splits(of_one_row, multiprocessors), affordable)


def expert_ranges(down: Layout, op: Record, multiprocessors: int) -> int:
    """How many blocks share the narrow experts of one span of outputs."""
    of_one_row = replace(down, inputs=usual_experts(op) * down.inputs)
    return min(count_splits(of_one_row, multiprocessors), int(op.experts), _MOST_EXPERT_RANGES)


def prefetched_chunks(layout: Layout, blocks: int, gpu: Gpu, step: StepTuning) -> int:
    """Of each block."""
    if not (gpu.overlaps_kernels and step.overlaps):
        return 0
    return int(gpu.l2_bytes * step.prefetch_share) // (blocks * BLOCK_TILES * layout.record_bytes)


def attention_blocks(tiles: int, kv_blocks: int, gpu: Gpu, step: StepTuning) -> int:
    """How many thread blocks share the context of one run of queries."""
    return min(max(step.attention_blocks * gpu.multiprocessors // tiles, 1), kv_blocks)
