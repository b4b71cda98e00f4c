"""How work is cut into blocks. Only `count_splits` can change a result, and it ignores the rows."""

from dataclasses import astuple, dataclass, replace

from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.packing import Layout, divide_up
from edgespec.tree import MAX_CHUNK_ROWS

#: Each has a CUDA graph. The last is for prefill, where blocks past the real rows end at once.
STEP_ROWS = (1, 8, 16, 32, 64, MAX_CHUNK_ROWS)
#: Fits every supported GPU; the RTX 4090 has the least.
MOST_SHARED_BYTES = 99 << 10

BLOCK_TILES = 8
WINDOW_RECORDS = 64
_MOST_ROWS_CONVERTED_IN_PLACE = 16
_SPLIT_OVERHEAD_CHUNKS = 1.0
_MERGE_CHUNKS = 2.0


@dataclass(frozen=True)
class LinearVariant:
    """The template arguments of `linear`."""

    bits: int
    group_size: int
    rows: int
    warp_tiles: int
    stages: int

    @property
    def kernel(self) -> str:
        return f"linear<{', '.join(map(str, astuple(self)))}>"

    @property
    def threads(self) -> int:
        return BLOCK_TILES // self.warp_tiles * 32

    @property
    def needs_prepared_rows(self) -> bool:
        return self.rows > _MOST_ROWS_CONVERTED_IN_PLACE

    @property
    def row_record_bytes(self) -> int:
        return (256 if self.bits <= 8 else 128) + 16

    @property
    def shared_bytes(self) -> int:
        tile_bytes = Layout(self.bits, self.group_size, outputs=1, inputs=1).record_bytes
        records = self.stages * self.rows if self.needs_prepared_rows else WINDOW_RECORDS
        return 384 + self.stages * BLOCK_TILES * tile_bytes + records * self.row_record_bytes


def linear_variant(layout: Layout, rows: int) -> LinearVariant:
    bits, block_rows = layout.bits, min(max(rows, 8), 64)
    group_size = layout.group_size if bits <= 8 else 32
    variant = LinearVariant(
        bits, group_size, block_rows, 1 if rows <= 16 else 2, 4 if bits == 4 else 3
    )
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


def prefetched_chunks(layout: Layout, blocks: int, gpu: Gpu) -> int:
    """Of each block, into L2 while the previous kernel ends."""
    if not gpu.overlaps_kernels:
        return 0
    return gpu.l2_bytes // 8 // (blocks * BLOCK_TILES * layout.record_bytes)


def attention_queries(queries: int, kv_heads: int, gpu: Gpu) -> int:
    """Per block, where each KV head has `queries`."""
    return 8 if queries <= 8 else 32


def attention_blocks(tiles: int, splits: int, gpu: Gpu) -> int:
    """How many blocks share the splits of one run of queries."""
    if tiles >= gpu.multiprocessors:
        return 1
    return min(splits, divide_up(2 * gpu.multiprocessors, tiles))


def prefill_rows(gpu: Gpu) -> int:
    """Every block reads all rows of a chunk, so they should stay in L2."""
    return MAX_CHUNK_ROWS if gpu.l2_bytes > 8 << 20 else MAX_CHUNK_ROWS // 2
