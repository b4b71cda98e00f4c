"""The KV cache's sizes, who uses which cache, and the launches that move its slots."""

from collections.abc import Sequence
from typing import Any

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Launch
from edgespec.backends.cuda.layout import divide_up
from edgespec.backends.cursor import LoanError, lent_caches
from edgespec.backends.plan import Plan
from edgespec.backends.record import Record
from edgespec.bundle.ops import SharedAttention, TreeAttention

_KEEP_THREADS, _PIECE_BYTES = 160, 16

#: What a lender's cache must have in common with a borrower's.
Form = tuple[int, int, int]


def kv_cache(op: Record, address: int, capacity: int, bits: int) -> Any:
    dims = op.head_dim + -op.head_dim % 32
    return arguments.KvCache(address, op.kv_heads, capacity, dims, bits // 8)


def kv_cache_bytes(op: Record, capacity: int, bits: int) -> int:
    cache = kv_cache(op, 0, capacity, bits)
    return int(cache.kv_heads * capacity * (2 * cache.dims * cache.element_bytes + 8))


def cache_form(op: Record, bits: int) -> Form:
    return op.kv_heads, op.head_dim, bits


def cache_numbers(plan: Plan) -> list[int | None]:
    """For each operator, which of the plan's own or borrowed caches it uses, of any kind."""
    numbers: list[int | None] = []
    owners: list[Record] = []
    for op in plan.operators:
        if op.kind.cache_name:
            numbers.append(len(owners))
            owners.append(op)
        elif op.kind is SharedAttention:
            attentions = [at for at, owner in enumerate(owners) if owner.kind is TreeAttention]
            numbers.append(op.source if op.past_only else attentions[op.source])
        else:
            numbers.append(None)
    return numbers


def borrowed_caches(
    plan: Plan, offers: Sequence[tuple[Sequence[tuple[Form, int]], int]]
) -> list[int]:
    """Their addresses. An offer is as for `lent_caches`."""
    readers = [op for op in plan.operators if op.kind is SharedAttention and op.past_only]
    if not offers and not readers:
        return []
    offered = dict(enumerate(form for caches, count in offers for form, _ in caches[:count]))
    read = [(op.source, cache_form(op, plan.cache_bits)) for op in readers]
    # It also gets those before one that it reads, whatever their form.
    needed = [cache_form(op, plan.cache_bits) for op in plan.attentions]
    needed += [offered[n] for n in offered if len(needed) <= n <= max(dict(read), default=-1)]
    if plan.is_recurrent or any(offered.get(source) != form for source, form in read):
        raise LoanError("a lent cache does not fit")
    return lent_caches(offers, needed)


def cache_table(plan: Plan, addresses: list[int], capacity: int) -> bytes:
    """What `keep_path` and `copy_slots` read. `addresses` are by operator."""
    caches = [
        kv_cache(op, address, capacity, plan.cache_bits)
        for op, address in zip(plan.operators, addresses, strict=True)
        if op.kind is TreeAttention
    ]
    return b"".join(map(bytes, caches or [arguments.KvCache()]))


def keep_launch(step: int, caches: int, plan: Plan) -> Launch:
    """It follows the copy of the Step, which later kernels read before they wait."""
    sizes = (kv_cache_bytes(op, 1, plan.cache_bits) // op.kv_heads for op in plan.attentions)
    runs = divide_up(max(sizes, default=1), _KEEP_THREADS * _PIECE_BYTES)
    grid, record = (*_heads_and_layers(plan), runs), arguments.KeepArguments(step, caches)
    return Launch("keep_path", grid, _KEEP_THREADS, 0, record, overlaps=False)


def copy_kv_block_launch(
    caches: int, packed: int, plan: Plan, kv_block: int, restores: bool
) -> Launch:
    first_slot = kv_block * KV_BLOCK_TOKENS
    record = arguments.CopySlotsArguments(caches, packed, first_slot, KV_BLOCK_TOKENS, restores)
    return Launch("copy_slots", (*_heads_and_layers(plan), 1), 256, 0, record, overlaps=False)


def packed_kv_block_bytes(plan: Plan) -> int:
    return sum(kv_cache_bytes(op, KV_BLOCK_TOKENS, plan.cache_bits) for op in plan.attentions)


def _heads_and_layers(plan: Plan) -> tuple[int, int]:
    return max((op.kv_heads for op in plan.attentions), default=1), max(len(plan.attentions), 1)
