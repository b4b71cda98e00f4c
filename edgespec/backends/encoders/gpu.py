"""What the encoders of the cuda and tensorrt backends share."""

import contextlib
from abc import abstractmethod

import numpy as np

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Builder, Tolerance
from edgespec.backends.cuda import driver
from edgespec.backends.cuda.device import Device
from edgespec.backends.encoders.base import Encoder, EncoderTarget
from edgespec.backends.encoders.footprint import require_memory_for
from edgespec.bundle.encoder.graph import EncoderGraph, Values
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.tensors import Floats


class GpuEncoder(Encoder):
    """Has a stream of its own."""

    #: Without this, it is given one sequence after another.
    takes_batches: bool
    #: By name, the addresses of float32 [sequences, rows, width].
    inputs: dict[str, int]
    outputs: dict[str, int]

    def __init__(self, stored: StoredEncoder, device: Device) -> None:
        super().__init__(stored)
        self.device = device

    @abstractmethod
    def enqueue(self, sequences: int, rows: int) -> None: ...

    def allocate(self, value: str) -> int:
        return self.device.allocate(self.graph.most_bytes(value))

    def _run(self, inputs: Values) -> dict[str, Floats]:
        sequences, rows = next(iter(inputs.values())).shape[:2]
        shapes = {name: self.graph.shapes[value] for name, value in self.graph.outputs.items()}
        outputs = {
            name: np.empty((sequences, rows // stride, width), np.float32)
            for name, (width, stride) in shapes.items()
        }
        count = sequences if self.takes_batches else 1
        with self.device.current():
            for first in range(0, sequences, count):
                for name, x in inputs.items():
                    self.device.upload(self.inputs[name], x[first : first + count])
                self.enqueue(count, rows)
                # A copy to pageable memory would spin a core until the encoder ends.
                self.device.wait()
                for name, y in outputs.items():
                    self.device.download(y[first : first + count], self.outputs[name])
            self.device.wait()
        return outputs

    def _close(self) -> None:
        self.device.close()


class GpuTarget(EncoderTarget):
    def __init__(self, builder: Builder) -> None:
        self.gpu = driver.find_gpu()
        self.target = f"{builder.name}-{self.gpu.architecture}"

    def tolerance(self, graph: EncoderGraph) -> Tolerance:
        return Tolerance(0.001) if graph.weights == "fp32" else Tolerance(0.01, 0.4)

    def open(self, stored: StoredEncoder, files: BuildFiles) -> Encoder:
        if self.gpu.integrated:
            require_memory_for(stored.graph, on_gpu=True)
        with contextlib.ExitStack() as on_failure:
            device = Device(self.gpu)
            on_failure.callback(device.close)
            with device.current():
                encoder = self.open_on(device, stored, files)
            on_failure.pop_all()
        return encoder

    @abstractmethod
    def open_on(self, device: Device, stored: StoredEncoder, files: BuildFiles) -> GpuEncoder: ...
