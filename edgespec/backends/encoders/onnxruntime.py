"""An encoder in ONNX Runtime, for the cpu and onnxruntime backends."""

from pathlib import Path

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Builder, Tolerance, code_digest
from edgespec.backends.encoders.base import Encoder, EncoderTarget
from edgespec.backends.encoders.footprint import require_memory_for
from edgespec.backends.encoders.layout import MODEL_FILE, input_name, output_name
from edgespec.backends.onnxruntime.layout import DATA_FILE
from edgespec.backends.onnxruntime.provider import Provider
from edgespec.bundle.encoder.graph import EncoderGraph, Values
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.tensors import Floats
from edgespec.device.host import device_name
from edgespec.errors import BackendError


class OnnxRuntimeTarget(EncoderTarget):
    def __init__(self, builder: Builder) -> None:
        self._name, self._threads = builder.name, builder.threads
        try:
            self._provider = Provider("cpu" if builder.name == "cpu" else None)
        except BackendError as error:
            raise BackendError(
                f"On the {builder.name} backend, images and embeddings need ONNX Runtime. {error}"
            ) from error
        self.target = f"onnxruntime-{self._provider.device}"
        self._on_gpu = self._provider.device != "cpu"
        self.key = {
            "code": code_digest(),
            "onnxruntime version": self._provider.version,
            "device": device_name(),
        }

    def tolerance(self, graph: EncoderGraph) -> Tolerance:
        return Tolerance(0.001, 0.0 if self._on_gpu else 3.0)

    def write(self, stored: StoredEncoder, folder: Path) -> None:
        # Importing onnx is slow, and a cached build does without it.
        from edgespec.backends.encoders.cpu_lowering import CpuLowering
        from edgespec.backends.encoders.lowering import Lowering

        (Lowering if self._on_gpu else CpuLowering)(stored, folder).write()

    def open(self, stored: StoredEncoder, files: BuildFiles) -> Encoder:
        require_memory_for(stored.graph, on_gpu=self._on_gpu)
        files.checked_path(DATA_FILE)
        model = files.checked_path(MODEL_FILE)
        return OnnxRuntimeEncoder(stored, self._name, self._provider, model, self._threads)


class OnnxRuntimeEncoder(Encoder):
    def __init__(
        self, stored: StoredEncoder, name: str, provider: Provider, model: Path, threads: int
    ) -> None:
        super().__init__(stored)
        self.name, self._provider = name, provider
        self._session = provider.open_session(model, threads, optimise=True)

    def _run(self, inputs: Values) -> dict[str, Floats]:
        names = list(self.graph.outputs)
        with self._provider.explaining_errors():
            outputs = self._session.run(
                [*map(output_name, names)], {input_name(name): x for name, x in inputs.items()}
            )
        return dict(zip(names, outputs, strict=True))

    def _close(self) -> None:
        self._session = None
