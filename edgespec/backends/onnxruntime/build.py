"""Building a bundle for onnxruntime, and opening the build."""

import json
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import MEMORY_REMEDY, Builder, Tolerance, code_digest
from edgespec.backends.onnxruntime.backend import OnnxRuntimeBackend
from edgespec.backends.onnxruntime.description import Description
from edgespec.backends.onnxruntime.layout import DATA_FILE
from edgespec.backends.onnxruntime.provider import Provider
from edgespec.backends.onnxruntime.states import reads_what_it_taps
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Operator
from edgespec.bundle.tensors import WeightFile, is_borrowed
from edgespec.device.host import device_name, require_memory
from edgespec.errors import BackendError
from edgespec.tree import MAX_TREE_ROWS, STATE_ROWS
from edgespec.typed_json import as_type

_DESCRIPTION_FILE = "description.json"
# Estimates: the library itself, with cuBLAS and cuDNN on a GPU.
_LIBRARY_BYTES = {"cpu": 128 << 20, "cuda": 768 << 20}


class OnnxRuntimeBuilder(Builder):
    name = "onnxruntime"
    weights_target = "weights-onnxruntime"
    options = (
        *("TreeAttention.window", "TreeAttention.bidirectional", "TreeAttention.value_norm"),
        *("TreeAttention.output_gate", "Linear.gelu", "SparseExperts.gelu", "Head.soft_cap"),
        *("Norm.groups", "Norm.residual_scale"),
        *("TreeAttention.mutual_images", "TreeAttention.shifts"),
    )

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._provider = Provider()
        self.target = f"onnxruntime-{self._provider.device}"
        self.key = {
            "code": code_digest(),
            "onnxruntime version": self._provider.version,
            "device": device_name(),
        }

    def operators(self) -> Collection[type[Operator]]:
        # Importing onnx is slow, and a cached build does without it.
        from edgespec.backends.onnxruntime.lowering import LOWERINGS

        return LOWERINGS

    def require_operators(self, graph: Graph) -> None:
        super().require_operators(graph)
        if reads_what_it_taps(graph):
            raise BackendError(
                "The onnxruntime backend lacks an Input of what a Tap wrote in the same step, "
                "which this model needs; choose another --backend."
            )

    def tolerance(self, weights: str) -> Tolerance:
        # Activations stay float32, so only the fp16 cache can round otherwise than the reference.
        return Tolerance(0.001) if weights == "fp32" else Tolerance(0.002, 0.1)

    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        copied = sum(weight.nbytes for weight in graph.weights if is_borrowed(weight))
        self._require_memory(Description.of(graph), weight_bytes + copied, context)

    def pack(self, graph: Graph, weights: WeightFile, folder: Path) -> None:
        from edgespec.backends.onnxruntime.lowering import lower

        lower(graph, weights, folder)
        (folder / _DESCRIPTION_FILE).write_text(json.dumps(asdict(Description.of(graph))))

    def open(self, files: BuildFiles, context: int) -> OnnxRuntimeBackend:
        description = as_type(Description, json.loads(files.read(_DESCRIPTION_FILE)))
        self._require_memory(description, files.size(DATA_FILE), context)
        return OnnxRuntimeBackend(
            self._provider,
            files,
            threads=self.threads,
            context=context,
            description=description,
            dense_experts=self.dense_experts,
            taps=self.taps,
            sharing=self.sharing,
        )

    def _require_memory(self, needs: Description, weight_bytes: int, context: int) -> None:
        """A Jetson's GPU shares this memory. onnxruntime cannot tell what another GPU has free."""
        fixed, slot_bytes = weight_bytes + needs.working_bytes, needs.temporary_slot_bytes
        if not self.sharing:
            state_width = max(self.taps.width, needs.ports.state_width)
            fixed += _LIBRARY_BYTES[self._provider.device] + 4 * STATE_ROWS * state_width
            fixed += needs.stream_bytes if self.taps.layers else 0
        if not (self.sharing and self.sharing.caches):
            slot_bytes += needs.cached_slot_bytes
        require_memory(
            fixed + (context + MAX_TREE_ROWS) * slot_bytes,
            f"The weights and a context of {context} tokens",
            MEMORY_REMEDY,
        )
