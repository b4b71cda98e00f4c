"""The structures of kernels/cuda, field for field. A test compares their layouts."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint8, c_uint64
from typing import Any

from edgespec.bundle.operators import MAX_EXPERTS
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, TOP_K

_ADDRESS, _INT = c_uint64, c_int32


def _structure(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, ctype) for ctype, names in groups for field in names.split()]
    # Without slots, ctypes would accept a misspelt field.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


Step = _structure(
    "Step",
    (_INT, "past rows is_chain first_logit_row kept_past kept_count"),
    (c_uint8 * MAX_TREE_ROWS, "kept"),
    (c_uint64 * MAX_TREE_ROWS, "ancestors"),
    (_INT * MAX_CHUNK_ROWS, "tokens"),
)
Prediction = _structure("Prediction", (_INT * TOP_K, "ids"), (c_float * TOP_K, "probabilities"))
StepView = _structure("StepView", (_ADDRESS, "step"), (_INT, "most_rows"))
Matrix = _structure("Matrix", (_ADDRESS, "data"), (_INT, "tiles chunks group_size inputs width"))
Activations = _structure("Activations", (_ADDRESS, "rows gain"), (_INT, "width"))
KvCache = _structure("KvCache", (_ADDRESS, "data"), (_INT, "kv_heads capacity dims element_bytes"))
Queries = _structure("Queries", (_ADDRESS, "data"), (_INT, "group"))

EmbedArguments = _structure(
    "EmbedArguments", (StepView, "step"), (Matrix, "table"), (_ADDRESS, "output")
)
PrepareArguments = _structure(
    "PrepareArguments",
    (StepView, "step"),
    (Activations, "source"),
    (_INT, "chunks block_rows"),
    (_ADDRESS, "records"),
)
LinearArguments = _structure(
    "LinearArguments",
    (StepView, "step"),
    (Matrix, "matrix"),
    (Activations, "source"),
    (_ADDRESS, "prepared bias residual output partial_sums counters"),
    (c_float, "epsilon"),
    (_INT, "swiglu first_row only_asked_rows window_records prefetched_chunks"),
)
Union = _structure(
    "Union", (_INT * (MAX_EXPERTS + 1), "slots_before"), (_INT * (MAX_EXPERTS + 3), "experts")
)
RouteArguments = _structure(
    "RouteArguments",
    (StepView, "step"),
    (_ADDRESS, "logits gate_scales gates unions experts_read"),
    (_INT, "experts logit_width top_k normalise_gates is_dense"),
    (c_float, "epsilon"),
)
Experts = _structure(
    "Experts", (_ADDRESS, "list"), (c_int64, "stride"), (_INT, "count most_slots split_chunks")
)
ExpertArguments = _structure("ExpertArguments", (LinearArguments, "linear"), (Experts, "experts"))
ActivateArguments = _structure(
    "ActivateArguments",
    (StepView, "step"),
    (Experts, "experts"),
    (_ADDRESS, "projected means gates norm records"),
    (_INT, "first_row block_rows width projected_width logit_width is_gated"),
    (c_float, "epsilon"),
)
WriteKvArguments = _structure(
    "WriteKvArguments",
    (StepView, "step"),
    (KvCache, "cache"),
    (Queries, "queries"),
    (_ADDRESS, "input frequencies query_norm key_norm"),
    (_INT, "head_dim"),
    (c_float, "epsilon scale"),
)
AttentionArguments = _structure(
    "AttentionArguments",
    (StepView, "step"),
    (KvCache, "cache"),
    (Queries, "queries"),
    (_ADDRESS, "output partial_sums counters"),
    (_INT, "head_dim"),
)
KeepArguments = _structure("KeepArguments", (_ADDRESS, "step caches"))
CopySlotsArguments = _structure(
    "CopySlotsArguments",
    (_ADDRESS, "caches packed"),
    (_INT, "head_bytes first_slot slots restores"),
)
TopKArguments = _structure(
    "TopKArguments",
    (StepView, "step"),
    (_ADDRESS, "logits predictions shortlists counters"),
    (_INT, "vocab_size first_row"),
)
SamplerArguments = _structure(
    "SamplerArguments",
    (_ADDRESS, "logits penalised scores candidates token"),
    (c_uint64, "seed"),
    (_INT, "position vocab_size penalised_count top_k"),
    (c_float, "inverse_temperature"),
    (_INT, "is_greedy"),
    (c_float, "top_p log_min_p repetition_penalty"),
)
ReadArguments = _structure(
    "ReadArguments", (_ADDRESS, "data"), (c_uint64, "count"), (_ADDRESS, "sink")
)
