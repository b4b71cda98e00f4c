"""How work is cut into blocks. Only splits can change a result, and they ignore the rows."""

from dataclasses import dataclass, replace

from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.packing import Layout, divide_up
from edgespec.native.binding import ExpertsRecord
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS

#: Each has a CUDA graph. The last is for prefill, where blocks past the real rows end at once.
STEP_ROWS = (1, 8, 16, 32, 64, MAX_CHUNK_ROWS)
#: Fits every supported GPU; the RTX 4090 has the least.
MOST_SHARED_BYTES = 99 << 10

BLOCK_TILES = 8
WINDOW_RECORDS = 64
_MOST_ROWS_CONVERTED_IN_PLACE = 16
_SPLIT_OVERHEAD_CHUNKS = 1.0
_MERGE_CHUNKS = 2.0
_MOST_MERGED_BLOCKS = 2048


@dataclass(frozen=True)
class LinearVariant:
    """The template arguments of `linear`, or of its two forms for experts."""

    bits: int
    group_size: int
    rows: int
    warp_tiles: int
    stages: int
    name: str = "linear"

    @property
    def kernel(self) -> str:
        sizes = self.bits, self.group_size, self.rows, self.warp_tiles, self.stages
        return f"{self.name}<{', '.join(map(str, sizes))}>"

    @property
    def _record(self) -> Layout:
        return Layout(self.bits, self.group_size, 1, 1, narrow=self.name == "contract_experts")

    @property
    def threads(self) -> int:
        return BLOCK_TILES // self.warp_tiles * 32

    @property
    def needs_prepared_rows(self) -> bool:
        return self._record.narrow or self.rows > _MOST_ROWS_CONVERTED_IN_PLACE

    @property
    def row_record_bytes(self) -> int:
        return self._record.chunk_inputs * (4 if self.bits == 32 else 2) + 16

    @property
    def shared_bytes(self) -> int:
        tile_bytes = self._record.record_bytes
        records = self.stages * self.rows if self.needs_prepared_rows else WINDOW_RECORDS
        return 384 + self.stages * BLOCK_TILES * tile_bytes + records * self.row_record_bytes


def linear_variant(layout: Layout, rows: int, name: str = "linear") -> LinearVariant:
    bits, block_rows = layout.bits, min(max(rows, 8), 64)
    group_size = layout.group_size if bits <= 8 else 32
    stages = ({4: 6, 8: 4} if layout.narrow else {4: 4}).get(bits, 3)
    variant = LinearVariant(bits, group_size, block_rows, 1 if rows <= 16 else 2, stages, name)
    while variant.shared_bytes > 80 << 10 and variant.stages > 2:
        variant = replace(variant, stages=variant.stages - 1)
    return variant


def count_splits(layout: Layout, gpu: Gpu) -> int:
    """The split of the inputs at which the busiest multiprocessor has the least to do."""
    columns = divide_up(layout.tiles, BLOCK_TILES)

    def cost(splits: int) -> float:
        blocks_per_multiprocessor = divide_up(columns * splits, gpu.multiprocessors)
        per_block = divide_up(layout.chunks, splits) + _SPLIT_OVERHEAD_CHUNKS
        return max(blocks_per_multiprocessor, 2) * per_block + _MERGE_CHUNKS * (splits > 1)

    most = min(layout.chunks, divide_up(4 * gpu.multiprocessors, columns), 16)
    return min(range(1, most + 1), key=cost)


def project_splits(up: Layout, experts: ExpertsRecord, gpu: Gpu) -> int:
    """For one row's experts, as far as the partial sums of all experts stay small."""
    of_one_row = replace(up, outputs=_usual_experts(experts) * up.outputs)
    most_columns = divide_up(experts.count * up.tiles, BLOCK_TILES)
    return min(count_splits(of_one_row, gpu), max(1, _MOST_MERGED_BLOCKS // most_columns))


def contract_splits(down: Layout, experts: ExpertsRecord, gpu: Gpu) -> tuple[int, int]:
    """The chunks of an expert in a split, and the number of splits.

    Dividing each expert is even for any union. Only narrow experts are also divided into ranges.
    """
    wanted = count_splits(replace(down, inputs=_usual_experts(experts) * down.inputs), gpu)
    split_chunks = divide_up(down.chunks, wanted)
    runs = divide_up(down.chunks, split_chunks)
    return split_chunks, runs * min(wanted // runs, experts.count)


def _usual_experts(experts: ExpertsRecord) -> int:
    """DECO is trained to choose a fifth."""
    return int(experts.top_k or divide_up(experts.count, 5))


def prefetched_chunks(layout: Layout, blocks: int, gpu: Gpu) -> int:
    """Of each block, into L2 while the previous kernel ends."""
    if not gpu.overlaps_kernels:
        return 0
    return gpu.l2_bytes // 8 // (blocks * BLOCK_TILES * layout.record_bytes)


def attention_queries(queries: int) -> int:
    """Per block, where each KV head has `queries`."""
    return 8 if queries <= 8 else 32


def attention_blocks(tiles: int, splits: int, gpu: Gpu) -> int:
    """How many blocks share the splits of one run of queries."""
    if tiles >= gpu.multiprocessors:
        return 1
    return min(splits, divide_up(2 * gpu.multiprocessors, tiles))


def prefill_rows(gpu: Gpu, has_experts: bool) -> int:
    """Every block reads all rows of a chunk, so they should stay in L2. Experts take one batch."""
    if has_experts:
        return MAX_TREE_ROWS
    return MAX_CHUNK_ROWS if gpu.l2_bytes > 8 << 20 else MAX_CHUNK_ROWS // 2
