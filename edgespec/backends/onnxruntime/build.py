"""Building a bundle for onnxruntime, and opening the build."""

import json
import logging
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import MEMORY_REMEDY, Builder, Tolerance, code_digest
from edgespec.backends.onnxruntime.backend import OnnxRuntimeBackend
from edgespec.backends.onnxruntime.layout import DATA_FILE, PASS_ROWS, PIECE_WEIGHTS
from edgespec.backends.onnxruntime.provider import Provider
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Operator, SparseExperts, TreeAttention
from edgespec.bundle.tensors import WeightFile
from edgespec.device.host import device_name, require_memory
from edgespec.tree import MAX_TREE_ROWS

logger = logging.getLogger(__name__)

_FOOTPRINT_FILE = "footprint.json"
# Estimates: the library itself, with cuBLAS and cuDNN on a GPU.
_LIBRARY_BYTES = {"cpu": 128 << 20, "cuda": 768 << 20}
# How many float32 temporaries of each kind are held at once, with the arena's slack.
_COPIES = 6


class OnnxRuntimeBuilder(Builder):
    name = "onnxruntime"
    weights_target = "weights-onnxruntime"

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._provider = Provider()
        self.target = f"onnxruntime-{self._provider.device}"
        self.key = {
            "code": code_digest(),
            "onnxruntime version": self._provider.version,
            "device": device_name(),
        }
        logger.warning(
            "onnxruntime does not promise bit-identical rows, so where two tokens nearly tie, "
            "speculation may choose another than plain decoding."
        )

    def operators(self) -> Collection[type[Operator]]:
        # Importing onnx is slow, and a cached build does without it.
        from edgespec.backends.onnxruntime.lowering import LOWERINGS

        return LOWERINGS

    def tolerance(self, weights: str) -> Tolerance:
        # Activations stay float32, so only the fp16 cache can round otherwise than the reference.
        return Tolerance(0.001) if weights == "fp32" else Tolerance(0.002, 0.1)

    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        self._require_memory(_Footprint.of(graph), weight_bytes, context)

    def pack(self, graph: Graph, weights: WeightFile, folder: Path) -> None:
        from edgespec.backends.onnxruntime.lowering import lower

        lower(graph, weights, folder)
        (folder / _FOOTPRINT_FILE).write_text(json.dumps(asdict(_Footprint.of(graph))))

    def open(self, files: BuildFiles, context: int) -> OnnxRuntimeBackend:
        footprint = _Footprint(**json.loads(files.read(_FOOTPRINT_FILE)))
        self._require_memory(footprint, files.size(DATA_FILE), context)
        return OnnxRuntimeBackend(
            self._provider,
            files,
            threads=self.threads,
            context=context,
            experts=footprint.experts,
            dense_experts=self.dense_experts,
        )

    def _require_memory(self, footprint: "_Footprint", weight_bytes: int, context: int) -> None:
        """A Jetson's GPU shares this memory. onnxruntime cannot tell what another GPU has free."""
        fixed = weight_bytes + footprint.working_bytes + _LIBRARY_BYTES[self._provider.device]
        require_memory(
            fixed + (context + MAX_TREE_ROWS) * footprint.slot_bytes,
            f"The weights and a context of {context} tokens",
            MEMORY_REMEDY,
        )


@dataclass(frozen=True)
class _Footprint:
    #: The expanded piece of a matrix, and a pass's widest values.
    working_bytes: int
    #: For each cache slot: its keys and values, and one layer's scores and float32 copies.
    slot_bytes: int
    experts: int

    @staticmethod
    def of(graph: Graph) -> "_Footprint":
        attentions = [op for op in graph.operators if isinstance(op, TreeAttention)]
        sparse = [op for op in graph.operators if isinstance(op, SparseExperts)]
        widths = [op.output_width for op in graph.operators]
        widest = max([*widths, *(2 * op.down.inputs for op in sparse)])
        cached = sum(
            2 * op.kv_heads * (op.head_dim * graph.cache_bits // 8 + 4) for op in attentions
        )
        temporary = max(
            (PASS_ROWS * op.heads + op.kv_heads * op.head_dim for op in attentions), default=0
        )
        return _Footprint(
            working_bytes=4 * _COPIES * (PIECE_WEIGHTS + PASS_ROWS * widest),
            slot_bytes=cached + 4 * _COPIES * temporary,
            experts=sum(op.experts for op in sparse),
        )
