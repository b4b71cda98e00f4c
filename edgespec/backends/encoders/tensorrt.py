"""An encoder as a TensorRT engine of stock layers, beside the language model's."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Builder, code_digest
from edgespec.backends.cuda import driver
from edgespec.backends.cuda.device import Device
from edgespec.backends.encoders.gpu import GpuEncoder, GpuTarget
from edgespec.backends.encoders.layout import MODEL_FILE, input_name, output_name
from edgespec.backends.tensorrt import build
from edgespec.backends.tensorrt.library import OTHER_BACKEND, create, import_tensorrt, take_error
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.device.host import require_memory
from edgespec.errors import BackendError, EdgespecError, first_line

# An estimate: the builder's libraries. It also holds the weights several times.
_BUILDER_BYTES, _WEIGHT_COPIES = 1500 << 20, 3
# The builder chooses its kernels for so many rows: a tile, or a camera's frame.
_USUAL_ROWS = 1024


class TensorRtTarget(GpuTarget):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.key = {
            "GPU": self.gpu.description,
            "CUDA driver": driver.driver_version(),
            "TensorRT version": import_tensorrt().__version__,
            "code": code_digest(),
        }

    def write(self, stored: StoredEncoder, folder: Path) -> None:
        # Importing onnx is slow, and a cached build does without it.
        from edgespec.backends.encoders.lowering import Lowering

        graph = stored.graph
        products = np.float32 if graph.weights == "fp32" else np.float16
        needed = _BUILDER_BYTES + _WEIGHT_COPIES * graph.parameters * np.dtype(products).itemsize
        require_memory(needed, "TensorRT's builder and the encoder", "pass --backend cuda")
        least = graph.row_multiple
        usual, most = (max(n - n % least, least) for n in (_USUAL_ROWS, graph.most_rows))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Lowering(stored, Path(scratch), products, sequences=1).write()
            rows = least, min(usual, most), most
            build.build_engine(Path(scratch, MODEL_FILE), folder / build.ENGINE_FILE, *rows)

    def open_on(self, device: Device, stored: StoredEncoder, files: BuildFiles) -> GpuEncoder:
        serialised = files.read(build.ENGINE_FILE)
        try:
            return TensorRtEncoder(stored, device, serialised)
        except EdgespecError:
            raise
        # The bindings of an untried version may raise anything, and `auto` must still fall back.
        except Exception as error:
            raise _failure(f"{type(error).__name__}: {first_line(error)}") from error


class TensorRtEncoder(GpuEncoder):
    # A profile of many sequences would take the memory of as many of the longest.
    name, takes_batches = "tensorrt", False

    def __init__(self, stored: StoredEncoder, device: Device, serialised: bytes) -> None:
        super().__init__(stored, device)
        # Each must be destroyed before those made earlier, and while the device is current. So
        # only this list holds them, and no variable that a traceback could keep.
        self._objects: list[Any] = []
        objects, trt = self._objects, import_tensorrt()

        def release() -> None:
            while objects:
                objects.pop()

        device.on_close(release)
        objects.append(create(trt.Runtime))
        _require(objects[0] is not None)
        objects.append(objects[0].deserialize_cuda_engine(serialised))
        _require(objects[1] is not None)
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        objects.append(objects[1].create_execution_context(strategy))
        _require(objects[-1] is not None)
        size = max(objects[1].device_memory_size_v2, 1)
        objects[-1].set_device_memory(device.allocate(size), size)
        self.inputs = {name: self.allocate(name) for name in self.graph.inputs}
        self.outputs = {name: self.allocate(value) for name, value in self.graph.outputs.items()}
        for spell, places in ((input_name, self.inputs), (output_name, self.outputs)):
            for name, address in places.items():
                _require(objects[-1].set_tensor_address(spell(name), address))

    def enqueue(self, sequences: int, rows: int) -> None:
        objects = self._objects
        for name, width in self.graph.inputs.items():
            _require(objects[-1].set_input_shape(input_name(name), (sequences, rows, width)))
        _require(objects[-1].execute_async_v3(int(self.device.stream)))


def _require(holds: bool) -> None:
    if not holds:
        raise _failure(take_error())


def _failure(reason: str) -> BackendError:
    return BackendError(
        f"TensorRT cannot run the encoder ({reason}); {OTHER_BACKEND}, and report a bug."
    )
