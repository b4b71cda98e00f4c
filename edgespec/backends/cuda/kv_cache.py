"""The KV cache's sizes, and the launches that move its slots."""

import math
from typing import Any

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Launch
from edgespec.backends.plan import Plan
from edgespec.backends.record import Record
from edgespec.bundle.ops import TreeAttention


def kv_cache(op: Record, address: int, capacity: int, bits: int) -> Any:
    dims = op.head_dim + -op.head_dim % 32
    return arguments.KvCache(address, op.kv_heads, capacity, dims, bits // 8)


def kv_cache_bytes(op: Record, capacity: int, bits: int) -> int:
    cache = kv_cache(op, 0, capacity, bits)
    return int(cache.kv_heads * capacity * (2 * cache.dims * cache.element_bytes + 8))


def cache_forms(plan: Plan) -> list[tuple[int, int, int]]:
    """What a lender's caches must have in common with a borrower's."""
    return [(op.kv_heads, op.head_dim, plan.cache_bits) for op in plan.attentions]


def cache_table(plan: Plan, addresses: list[int], capacity: int) -> bytes:
    """What `keep_path` and `copy_slots` read. `addresses` are those of every kind of cache."""
    caches = [
        kv_cache(op, address, capacity, plan.cache_bits)
        for op, address in zip(plan.with_caches, addresses, strict=True)
        if op.kind is TreeAttention
    ]
    return b"".join(map(bytes, caches or [arguments.KvCache()]))


def keep_launch(step: int, caches: int, attentions: list[Record]) -> Launch:
    """It follows the copy of the Step, which later kernels read before they wait."""
    grid = _heads_and_layers(attentions)
    return Launch("keep_path", grid, 160, 0, arguments.KeepArguments(step, caches), overlaps=False)


def copy_kv_block_launch(
    caches: int, packed: int, plan: Plan, kv_block: int, restores: bool
) -> Launch:
    first_slot = kv_block * KV_BLOCK_TOKENS
    record = arguments.CopySlotsArguments(
        caches, packed, _head_kv_block_bytes(plan), first_slot, KV_BLOCK_TOKENS, restores
    )
    return Launch("copy_slots", _heads_and_layers(plan.attentions), 256, 0, record, overlaps=False)


def packed_kv_block_bytes(plan: Plan) -> int:
    return math.prod(_heads_and_layers(plan.attentions)) * _head_kv_block_bytes(plan)


def _head_kv_block_bytes(plan: Plan) -> int:
    sizes = (
        kv_cache_bytes(op, KV_BLOCK_TOKENS, plan.cache_bits) // op.kv_heads
        for op in plan.attentions
    )
    return int(max(sizes, default=0))


def _heads_and_layers(attentions: list[Record]) -> tuple[int, int, int]:
    return max((op.kv_heads for op in attentions), default=1), max(len(attentions), 1), 1
