"""What opening a build must know of its graph, which is not read again."""

from dataclasses import dataclass

from edgespec.backends.onnxruntime.layout import PASS_ROWS, PIECE_WEIGHTS
from edgespec.backends.onnxruntime.states import Ports
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import (
    Embed,
    SharedAttention,
    SparseExperts,
    TreeAttention,
    TreeConvolution,
    TreeDeltaNet,
)

# How many float32 temporaries of each kind are held at once, with the arena's slack.
_COPIES = 6


@dataclass(frozen=True)
class Description:
    #: The expanded piece of a matrix, and a pass's widest values; recurrent states and records.
    working_bytes: int
    #: Of every layer's residual stream, which a tapped pass holds until it ends.
    stream_bytes: int
    #: For each cache slot: its keys and values; and one layer's scores and float32 copies.
    cached_slot_bytes: int
    temporary_slot_bytes: int
    experts: int
    embedded_ids: int
    has_head: bool
    is_bidirectional: bool
    is_recurrent: bool
    ports: Ports

    @staticmethod
    def of(graph: Graph) -> "Description":
        attentions = [op for op in graph.operators if isinstance(op, TreeAttention)]
        sparse = [op for op in graph.operators if isinstance(op, SparseExperts)]
        tables = [op.weight for op in graph.operators if isinstance(op, Embed)]
        widths = [op.output_width for op in graph.operators]
        widest = max([*widths, *(2 * op.down.inputs for op in sparse)])
        readers = [op for op in graph.operators if isinstance(op, TreeAttention | SharedAttention)]
        temporary = max(
            (PASS_ROWS * op.heads + op.kv_heads * op.head_dim for op in readers), default=0
        )
        return Description(
            working_bytes=4 * _COPIES * (PIECE_WEIGHTS + PASS_ROWS * widest)
            + _recurrent_bytes(graph),
            stream_bytes=4 * PASS_ROWS * widths[0] * len(graph.layer_starts),
            cached_slot_bytes=sum(
                2 * op.kv_heads * (op.head_dim * graph.cache_bits // 8 + 4) for op in attentions
            ),
            temporary_slot_bytes=4 * _COPIES * temporary,
            experts=sum(op.experts for op in sparse),
            embedded_ids=min((table.outputs for table in tables), default=2**31),
            has_head=graph.vocab_size > 0,
            is_bidirectional=any(op.bidirectional for op in attentions),
            is_recurrent=graph.is_recurrent,
            ports=Ports.of(graph),
        )


def _recurrent_bytes(graph: Graph) -> int:
    floats = 0
    for op in graph.operators:
        if isinstance(op, TreeConvolution | TreeDeltaNet):
            keys = op.value_heads * op.key_dim if isinstance(op, TreeDeltaNet) else 0
            # The last pass's records are let go only when the next has made its own.
            floats += 2 * PASS_ROWS * (op.output_width + keys)
    return graph.state_bytes + 4 * floats
