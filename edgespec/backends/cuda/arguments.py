"""The structures of kernels/cuda, field for field. A test compares their layouts."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint8, c_uint64
from typing import Any

from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS, TOP_K

_ADDRESS, _INT = c_uint64, c_int32


def _structure(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, ctype) for ctype, names in groups for field in names.split()]
    # Without slots, ctypes would accept a misspelt field.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


Rule = _structure(
    "Rule",
    (c_uint64, "seed"),
    (_INT, "root position is_greedy top_k"),
    (c_float, "inverse_temperature top_p log_min_p"),
    (c_float, "repetition_penalty presence_penalty frequency_penalty"),
    (_INT, "is_adjusted biases marks is_masked"),
)
Step = _structure(
    "Step",
    (_INT, "past rows is_chain is_image first_logit_row is_coarse kept_past kept_count"),
    (_INT, "kept_side replayed_count"),
    (c_uint8 * MAX_TREE_ROWS, "kept replayed"),
    (Rule, "rule"),
    (c_uint64 * MAX_TREE_ROWS, "ancestors"),
    (_INT * MAX_CHUNK_ROWS, "tokens"),
    (_INT, "destination"),
    (_INT * MAX_CHUNK_ROWS, "sources"),
)
Prediction = _structure("Prediction", (_INT * TOP_K, "ids"), (c_float * TOP_K, "probabilities"))
Path = _structure("Path", (_INT, "length"), (_INT * MAX_TREE_ROWS, "rows tokens"))
StepView = _structure("StepView", (_ADDRESS, "step"), (_INT, "most_rows"))

Matrix = _structure(
    "Matrix", (_ADDRESS, "data factors"), (_INT, "tile_bytes tiles chunks inputs width")
)
Records = _structure("Records", (_ADDRESS, "data"), (_INT, "chunk_inputs rows"))
Consumer = _structure("Consumer", (Records, "records"), (_ADDRESS, "float_records gain"))
EmbedArguments = _structure(
    "EmbedArguments",
    (StepView, "step"),
    (Matrix, "table"),
    (_ADDRESS, "output"),
    (Consumer, "consumer"),
)
PrepareArguments = _structure(
    "PrepareArguments",
    (StepView, "step"),
    (Consumer, "consumer"),
    (_ADDRESS, "values"),
    (_INT, "width"),
)
StateColumns = _structure("StateColumns", (_ADDRESS, "data"), (_INT, "stride width"))
InputArguments = _structure(
    "InputArguments",
    (StepView, "step"),
    (StateColumns, "states"),
    (_ADDRESS, "otherwise output"),
    (Consumer, "consumer"),
)
TapArguments = _structure(
    "TapArguments",
    (StepView, "step"),
    (StateColumns, "states"),
    (_ADDRESS, "input"),
    (c_float, "scale"),
)
NormArguments = _structure(
    "NormArguments",
    (StepView, "step"),
    (_ADDRESS, "input gain residual output"),
    (Consumer, "consumer"),
    (_INT, "width groups"),
    (c_float, "epsilon scale residual_scale"),
)
GateArguments = _structure(
    "GateArguments",
    (StepView, "step"),
    (_ADDRESS, "input gate residual output"),
    (Consumer, "consumer"),
    (_INT, "width input_width gate_width is_gelu"),
)
ProductArguments = _structure(
    "ProductArguments",
    (Matrix, "matrix"),
    (Records, "source"),
    (_ADDRESS, "partial_sums counters"),
    (_INT, "has_norm"),
    (c_float, "epsilon"),
    (_INT, "prefetched_chunks"),
)
LinearArguments = _structure(
    "LinearArguments",
    (StepView, "step"),
    (ProductArguments, "product"),
    (_ADDRESS, "bias residual output"),
    (Consumer, "consumer"),
    (_ADDRESS, "span_counters"),
    (_INT, "swiglu is_gelu"),
)

HeadArguments = _structure(
    "HeadArguments",
    (StepView, "step"),
    (ProductArguments, "product"),
    (_ADDRESS, "logits peaks shortlists"),
    (_INT, "first_row"),
    (c_float, "soft_cap"),
)
CoarseVariances = _structure("CoarseVariances", (_ADDRESS, "of_groups of_tokens of_spans"))
PredictArguments = _structure(
    "PredictArguments",
    (HeadArguments, "head"),
    (CoarseVariances, "variances"),
    (_ADDRESS, "predictions"),
)
ChoiceArguments = _structure(
    "ChoiceArguments",
    (StepView, "step"),
    (_ADDRESS, "logits lists masks adjustments summaries"),
    (c_uint64, "open_rows"),
    (_INT, "vocab_size most_entries"),
)
AcceptArguments = _structure(
    "AcceptArguments", (ChoiceArguments, "choice"), (_ADDRESS, "predictions candidates path")
)

ExpertLists = _structure(
    "ExpertLists",
    (_ADDRESS, "members first_pairs pairs tiles counts"),
    (_INT, "experts first_row tile_rows"),
)
RouteArguments = _structure(
    "RouteArguments",
    (StepView, "step"),
    (ExpertLists, "lists"),
    (_ADDRESS, "logits gate_scales gates counter experts_read"),
    (_INT, "logit_width top_k normalise_gates is_dense"),
    (c_float, "epsilon"),
)
ExpertArguments = _structure(
    "ExpertArguments",
    (ProductArguments, "product"),
    (ExpertLists, "lists"),
    (c_int64, "stride"),
    (_ADDRESS, "output"),
    (_INT, "reads_pairs"),
)
ActivateArguments = _structure(
    "ActivateArguments",
    (ExpertLists, "lists"),
    (_ADDRESS, "projected means gates norm factors"),
    (c_int64, "stride"),
    (Records, "records"),
    (_INT, "width logit_width is_gated is_gelu"),
    (c_float, "epsilon"),
)
CombineArguments = _structure(
    "CombineArguments",
    (StepView, "step"),
    (ExpertLists, "lists"),
    (_ADDRESS, "results residual output"),
    (Consumer, "consumer"),
    (_INT, "width"),
)
AccumulateArguments = _structure(
    "AccumulateArguments",
    (StepView, "step"),
    (ExpertLists, "lists"),
    (Matrix, "matrix"),
    (c_int64, "stride"),
    (Records, "source"),
    (_ADDRESS, "residual output partial_sums counters"),
    (Consumer, "consumer"),
    (_INT, "block_rows"),
)

KvCache = _structure("KvCache", (_ADDRESS, "data"), (_INT, "kv_heads capacity dims element_bytes"))
Queries = _structure("Queries", (_ADDRESS, "data factors"), (_INT, "group tiles slices"))
Partials = _structure("Partials", (_ADDRESS, "data"), (_INT, "blocks heads passes pass_dims"))
Sight = _structure("Sight", (_INT, "window is_bidirectional has_mutual_images is_past_only"))
WriteKvArguments = _structure(
    "WriteKvArguments",
    (StepView, "step"),
    (KvCache, "cache"),
    (Queries, "queries"),
    (_ADDRESS, "input frequencies query_norm key_norm shifts"),
    (_INT, "head_dim input_width vectors has_value_norm is_past_only"),
    (c_float, "epsilon scale"),
)
AttentionArguments = _structure(
    "AttentionArguments",
    (StepView, "step"),
    (KvCache, "cache"),
    (Queries, "queries"),
    (Partials, "partials"),
    (_INT, "tree_slots warp_rows"),
    (Sight, "sight"),
)
FinishArguments = _structure(
    "FinishArguments",
    (StepView, "step"),
    (Partials, "partials"),
    (_ADDRESS, "gates output"),
    (Consumer, "consumer"),
    (_INT, "capacity head_dim input_width"),
    (Sight, "sight"),
)
KeepArguments = _structure("KeepArguments", (_ADDRESS, "step caches"))
CopySlotsArguments = _structure(
    "CopySlotsArguments",
    (_ADDRESS, "caches packed"),
    (_INT, "first_slot slots restores"),
)

Sides = _structure("Sides", (_ADDRESS, "data"), (_INT, "side_floats"))
ConvolutionArguments = _structure(
    "ConvolutionArguments",
    (StepView, "step"),
    (Sides, "sides"),
    (_ADDRESS, "input weight bias output"),
    (Consumer, "consumer"),
    (_INT, "width input_width taps is_gated"),
)
DeltaNetArguments = _structure(
    "DeltaNetArguments",
    (StepView, "step"),
    (Sides, "sides"),
    (_ADDRESS, "input gate rates decay rate_bias norm output"),
    (Consumer, "consumer"),
    (_INT, "key_heads value_heads key_dim value_dim gate_width"),
    (c_float, "epsilon"),
)

ReadArguments = _structure(
    "ReadArguments", (_ADDRESS, "data"), (c_uint64, "count"), (_ADDRESS, "sink")
)
InstructionArguments = _structure(
    "InstructionArguments", (_ADDRESS, "a b c of_fp16 of_tf32 rows columns of_halves")
)

MapArguments = _structure(
    "MapArguments",
    (_ADDRESS, "first second third output"),
    (_INT, "mapping count width span pairs"),
    (c_float, "low high"),
)
RunNormArguments = _structure(
    "RunNormArguments",
    (_ADDRESS, "input gain bias output"),
    (_INT, "runs size is_centred"),
    (c_float, "epsilon"),
)
OperandArguments = _structure(
    "OperandArguments", (_ADDRESS, "input output factors"), (_INT, "runs size padded")
)
DenseArguments = _structure(
    "DenseArguments",
    (_ADDRESS, "operands weights factors bias output"),
    (_INT, "rows outputs chunks"),
)
FullAttentionArguments = _structure(
    "FullAttentionArguments",
    (_ADDRESS, "queries keys values mask output"),
    (_INT, "rows heads size"),
    (c_float, "scale masked_score"),
)
