"""The memory that an open encoder takes, once it has run its largest input."""

from edgespec.bundle.encoder import ops
from edgespec.bundle.encoder.graph import EncoderGraph
from edgespec.device.host import require_memory

# ONNX Runtime's, as measured. A GPU's libraries are the language model's too.
_LIBRARY_BYTES = 35_000_000


def encoder_bytes(graph: EncoderGraph, *, on_gpu: bool) -> int:
    widths = {"int8": 2, "fp16": 2} if on_gpu else {"int8": 1}
    weights = graph.parameters * widths.get(graph.weights, 4)
    tables = sum(table.nbytes for table in graph.tables.values())
    # Lowered operations have temporaries, and no allocator reuses all that it could.
    working = 3 * _live_bytes(graph) + (0 if on_gpu else _LIBRARY_BYTES + _score_bytes(graph))
    return weights + tables + working


def require_memory_for(graph: EncoderGraph, *, on_gpu: bool) -> None:
    """A Jetson's GPU shares this memory."""
    remedy = "export the model with --weights int8, or a vision model with --text-only"
    require_memory(encoder_bytes(graph, on_gpu=on_gpu), "The encoder and its values", remedy)


def _live_bytes(graph: EncoderGraph) -> int:
    sizes = {name: graph.most_bytes(name) for name in graph.shapes}
    live = most = sum(sizes[name] for name in graph.inputs)
    for op, done in zip(graph.operations, graph.last_reads(), strict=True):
        most = max(most, live + sizes[op.output])
        live += sizes[op.output] - sum(sizes[name] for name in done)
    return most


def _score_bytes(graph: EncoderGraph) -> int:
    """ONNX Runtime holds all scores at once only if there is a mask."""
    masked = [op for op in graph.operations if isinstance(op, ops.Attention) and op.inputs[3:]]
    return 4 * max((op.heads for op in masked), default=0) * graph.most_rows**2
