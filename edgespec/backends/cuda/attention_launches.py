"""The launches of TreeAttention and SharedAttention. kernels/cuda/attention.cuh explains them."""

from collections.abc import Iterator

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda import arguments, tuning
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.kv_cache import kv_cache
from edgespec.backends.cuda.launcher import Launcher
from edgespec.backends.cuda.layout import FLOAT_BYTES, divide_up
from edgespec.bundle.ops import SharedAttention
from edgespec.tree import MAX_TREE_ROWS

_SLICE_BYTES = 128
_TILE_QUERIES, _WARPS = 16, 4
_SEGMENT_KV_BLOCKS = 4
_USUAL_MOST_DIMS = 256


def attention_launches(here: Launcher) -> Iterator[Launch]:
    op, at, shape, scratch = here.op, here.at, here.shape, here.scratch
    is_shared = op.kind is SharedAttention
    sight = (
        arguments.Sight(op.window, is_past_only=op.past_only)
        if is_shared
        else arguments.Sight(op.window, op.bidirectional, op.mutual_images)
    )
    cache = kv_cache(op, at.cache, shape.capacity, shape.cache_bits)
    group, slices = (
        op.heads // op.kv_heads,
        divide_up(cache.dims * cache.element_bytes, _SLICE_BYTES),
    )
    tiles = divide_up(shape.rows * group, _TILE_QUERIES)
    count = op.kv_heads * tiles * _TILE_QUERIES
    operands, factors = (
        scratch.take(count * slices * _SLICE_BYTES),
        scratch.take(count * FLOAT_BYTES),
    )
    queries = arguments.Queries(operands, factors, group, tiles, slices)
    write = arguments.WriteKvArguments(
        step=here.step,
        cache=cache,
        queries=queries,
        input=at.input,
        frequencies=at.frequencies,
        query_norm=at.query_norm,
        key_norm=0 if is_shared else at.key_norm,
        shifts=0 if is_shared else at.shifts,
        head_dim=op.head_dim,
        input_width=op.input.width,
        vectors=op.heads if is_shared else op.heads + 2 * op.kv_heads,
        has_value_norm=not is_shared and op.value_norm,
        is_past_only=sight.is_past_only,
        epsilon=op.epsilon,
        scale=op.scale,
    )
    grid = (divide_up(write.vectors, 4), shape.rows, 1)
    most_dims = op.head_dim + -op.head_dim % _USUAL_MOST_DIMS
    yield here.launch(f"write_kv<{shape.cache_bits}, {most_dims}>", grid, 128, 0, write)
    if not here.link.is_read:
        return

    variant = "_with_options" if any(bytes(sight)) else ""
    pass_slices = 2 - slices % 2
    passes, pass_dims = slices // pass_slices, pass_slices * _SLICE_BYTES // cache.element_bytes
    runs, kv_blocks = divide_up(tiles, _WARPS), shape.capacity // KV_BLOCK_TOKENS
    blocks = tuning.attention_blocks(
        runs * op.kv_heads * passes, kv_blocks, shape.gpu, shape.tuning
    )
    # Thread blocks leave single KV blocks only while they outnumber the segments.
    single_kv_blocks = min(_SEGMENT_KV_BLOCKS * (blocks - 1), kv_blocks)
    parts = max(single_kv_blocks, divide_up(kv_blocks, _SEGMENT_KV_BLOCKS)) if blocks > 1 else 1
    floats = parts * shape.rows * op.heads * passes * (pass_dims + 8)
    partials = arguments.Partials(
        scratch.take(floats * FLOAT_BYTES), blocks, op.heads, passes, pass_dims
    )
    may_branch = 1 < shape.rows <= MAX_TREE_ROWS
    tree_slots = 16 * divide_up(shape.rows, 16) if may_branch else 0
    warp_rows = divide_up(_TILE_QUERIES - 1, group) + 1 if may_branch else 1
    stage_bytes = (KV_BLOCK_TOKENS + tree_slots) * (_SLICE_BYTES + 8)
    yield here.launch(
        f"attend{variant}<{shape.cache_bits}, {pass_slices}>",
        (blocks, runs, op.kv_heads * passes),
        32 * _WARPS,
        2 * stage_bytes + _WARPS * warp_rows * KV_BLOCK_TOKENS,
        arguments.AttentionArguments(
            here.step, cache, queries, partials, tree_slots, warp_rows, sight
        ),
    )

    finish = arguments.FinishArguments(
        step=here.step,
        partials=partials,
        output=at.output,
        consumer=here.consumer(),
        capacity=shape.capacity,
        head_dim=op.head_dim,
        input_width=op.input.width,
        sight=sight,
    )
    if not is_shared and op.output_gate:
        finish.gates = at.input + FLOAT_BYTES * (op.input.width - op.output.width)
    grid = (divide_up(op.heads * op.head_dim, 256), shape.rows, 1)
    yield here.launch(f"finish_attention{variant}", grid, 128, 0, finish)
