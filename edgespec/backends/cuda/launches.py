"""The launches of each operator. The cuda backend and the TensorRT plugins both make these."""

import math
from collections.abc import Iterator
from typing import Any

from edgespec.backends.base import ATTENTION_SPLIT
from edgespec.backends.cuda import arguments, tuning
from edgespec.backends.cuda.driver import Launch
from edgespec.backends.cuda.expert_launches import ExpertLaunches
from edgespec.backends.cuda.linear_launches import linear_launches, matrix_at
from edgespec.backends.cuda.operands import COUNTER_BYTES, FLOAT_BYTES, Operands, Scratch, StepShape
from edgespec.backends.cuda.packing import Layout, divide_up
from edgespec.backends.plan import Plan
from edgespec.native import binding
from edgespec.native.binding import OperatorRecord
from edgespec.sampling import Sampling
from edgespec.tree import MAX_TREE_ROWS

#: The head computes this many rows at a time, and row r leaves its logits in row r % LOGIT_ROWS.
LOGIT_ROWS = MAX_TREE_ROWS

_SHORTLIST_BYTES = 80


class OperatorLaunches:
    """`launches` in order, and the `scratch_bytes` that they use."""

    def __init__(self, op: OperatorRecord, at: Operands, shape: StepShape) -> None:
        self._op, self._at, self._shape = op, at, shape
        self._step = arguments.StepView(at.step, shape.rows)
        self._scratch = Scratch(at.scratch)
        make = {
            binding.EMBED: self._embed,
            binding.LINEAR: self._linear,
            binding.TREE_ATTENTION: self._attention,
            binding.SPARSE_EXPERTS: self._experts,
            binding.HEAD: self._head,
        }[op.kind]
        self.launches = list(make())
        self.scratch_bytes = self._scratch.used_bytes

    def _embed(self) -> Iterator[Launch]:
        layout, at = Layout.of(self._op.weight), self._at
        grid = (divide_up(layout.inputs, 256), self._shape.rows, 1)
        embed = arguments.EmbedArguments(self._step, matrix_at(at.weight, layout), at.output)
        yield Launch(f"embed<{layout.bits}>", grid, 256, 0, embed)

    def _linear(self) -> Iterator[Launch]:
        return linear_launches(self._op, self._at, self._shape, self._scratch, self._shape.rows)

    def _experts(self) -> Iterator[Launch]:
        return iter(ExpertLaunches(self._op, self._at, self._shape, self._scratch))

    def _head(self) -> Iterator[Launch]:
        vocab_size, rows = self._op.weight.outputs, min(self._shape.rows, LOGIT_ROWS)
        blocks = min(divide_up(vocab_size, 2048), 32)
        shortlists = self._scratch.take(rows * blocks * _SHORTLIST_BYTES)
        for launch in linear_launches(self._op, self._at, self._shape, self._scratch, LOGIT_ROWS):
            yield launch
            if isinstance(launch.arguments, arguments.LinearArguments):
                top_k = arguments.TopKArguments(
                    step=self._step,
                    logits=self._at.output,
                    predictions=self._at.predictions,
                    shortlists=shortlists,
                    counters=self._scratch.counters(rows),
                    vocab_size=vocab_size,
                    first_row=launch.arguments.first_row,
                )
                yield Launch("top_k", (blocks, rows, 1), 256, 16 + 8 * _SHORTLIST_BYTES, top_k)

    def _attention(self) -> Iterator[Launch]:
        op, at, shape = self._op, self._at, self._shape
        cache = kv_cache(op, at.cache, shape.capacity, shape.cache_bits)
        group, row_bytes = op.heads // op.kv_heads, cache.dims * cache.element_bytes
        queries = arguments.Queries(
            self._scratch.take(op.heads * shape.rows * (row_bytes + 16)), group
        )
        write = arguments.WriteKvArguments(
            step=self._step,
            cache=cache,
            queries=queries,
            input=at.input,
            frequencies=at.frequencies,
            query_norm=at.query_norm,
            key_norm=at.key_norm,
            head_dim=op.head_dim,
            epsilon=op.epsilon,
            scale=op.scale,
        )
        grid = (divide_up(op.heads + 2 * op.kv_heads, 4), shape.rows, 1)
        yield Launch(f"write_kv<{shape.cache_bits}>", grid, 128, 0, write)

        per_block = tuning.attention_queries(shape.rows * group)
        runs = divide_up(shape.rows * group, per_block)
        passes = op.kv_heads * divide_up(op.head_dim, 128)
        splits = shape.capacity // ATTENTION_SPLIT
        blocks = tuning.attention_blocks(runs * passes, splits, shape.gpu)
        merged = runs * passes * (blocks > 1)
        attend = arguments.AttentionArguments(
            step=self._step,
            cache=cache,
            queries=queries,
            output=at.output,
            partial_sums=self._scratch.take(merged * splits * per_block * 130 * FLOAT_BYTES),
            counters=self._scratch.counters(merged),
            head_dim=op.head_dim,
        )
        # The parts are listed in AttentionBlock.
        shared = 16 + 192 * 4 + per_block * (16 + MAX_TREE_ROWS + 200 * 4 + (row_bytes | 64))
        kernel = f"attend<{shape.cache_bits}, {per_block}>"
        yield Launch(kernel, (blocks, runs, passes), 256, shared, attend)


def kv_cache(op: OperatorRecord, address: int, capacity: int, bits: int) -> Any:
    dims = op.head_dim + -op.head_dim % 32
    return arguments.KvCache(address, op.kv_heads, capacity, dims, bits // 8)


def kv_cache_bytes(op: OperatorRecord, capacity: int, bits: int) -> int:
    cache = kv_cache(op, 0, capacity, bits)
    return int(cache.kv_heads * capacity * (2 * cache.dims * cache.element_bytes + 8))


def keep_launch(step: int, caches: int, attentions: list[OperatorRecord]) -> Launch:
    """It follows the copy of the Step, which later kernels read before they wait."""
    grid = _heads_and_layers(attentions)
    return Launch("keep_path", grid, 160, 0, arguments.KeepArguments(step, caches), overlaps=False)


def copy_split_launch(caches: int, packed: int, plan: Plan, split: int, restores: bool) -> Launch:
    first_slot = split * ATTENTION_SPLIT
    record = arguments.CopySlotsArguments(
        caches, packed, _head_split_bytes(plan), first_slot, ATTENTION_SPLIT, restores
    )
    return Launch("copy_slots", _heads_and_layers(plan.attentions), 256, 0, record, overlaps=False)


def packed_split_bytes(plan: Plan) -> int:
    return math.prod(_heads_and_layers(plan.attentions)) * _head_split_bytes(plan)


def _head_split_bytes(plan: Plan) -> int:
    sizes = (
        kv_cache_bytes(op, ATTENTION_SPLIT, plan.cache_bits) // op.kv_heads
        for op in plan.attentions
    )
    return int(max(sizes, default=0))


def _heads_and_layers(attentions: list[OperatorRecord]) -> tuple[int, int, int]:
    return max((op.kv_heads for op in attentions), default=1), max(len(attentions), 1), 1


def sampler_scratch_bytes(vocab_size: int) -> int:
    return COUNTER_BYTES + 12 * vocab_size


def sample_launch(
    sampling: Sampling,
    position: int,
    vocab_size: int,
    logits: int,
    scratch: int,
    choice: int,
    penalised: int,
) -> Launch:
    """At `choice` there is room for the token, followed by `penalised` ids."""
    sample = arguments.SamplerArguments(
        logits=logits,
        penalised=choice + 4,
        candidates=scratch + COUNTER_BYTES,
        scores=scratch + COUNTER_BYTES + 8 * vocab_size,
        token=choice,
        seed=sampling.seed,
        position=position,
        vocab_size=vocab_size,
        penalised_count=penalised,
        top_k=sampling.top_k,
        inverse_temperature=1 / max(sampling.temperature, 1e-30),
        is_greedy=sampling.temperature == 0,
        top_p=sampling.top_p,
        log_min_p=math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf,
        repetition_penalty=sampling.repetition_penalty,
    )
    return Launch("sample", (1, 1, 1), 1024, 2 * 32 * 8 + 16, sample, overlaps=False)


def read_launch(address: int, size: int, sink: int) -> Launch:
    read = arguments.ReadArguments(address, size // 16, sink)
    return Launch(
        "read_memory", (divide_up(size // 16, 512 * 4), 1, 1), 512, 0, read, overlaps=False
    )
