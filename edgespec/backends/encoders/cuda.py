"""An encoder on our own kernels, which need nothing but the driver and NVRTC."""

import collections
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Builder, code_digest
from edgespec.backends.cuda import compiler, driver
from edgespec.backends.cuda.device import Device
from edgespec.backends.encoders.cuda_launches import (
    Launcher,
    operand_bits,
    operand_bytes,
    padded_inputs,
)
from edgespec.backends.encoders.gpu import GpuEncoder, GpuTarget
from edgespec.bundle.encoder import ops
from edgespec.bundle.encoder.graph import EncoderGraph
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.tensors import Matrix, Tensor

_KERNELS_FILE, _PACKED_FILE = "kernels.json", "packed.bin"
_ALIGNMENT = 256


class CudaTarget(GpuTarget):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._require_tools = builder.require_tools
        self.key = {
            "GPU": self.gpu.description,
            "CUDA driver": driver.driver_version(),
            "kernel source": compiler.source_digest(),
            "code": code_digest(),
        }

    def write(self, stored: StoredEncoder, folder: Path) -> None:
        self._require_tools()
        graph, bits = stored.graph, operand_bits(stored.graph)
        cubins = compiler.compile_kernels(kernels_of(graph), self.gpu.architecture)
        (folder / _KERNELS_FILE).write_text(compiler.cubins_to_json(cubins))
        linears = {op.weight: op for op in graph.operations if isinstance(op, ops.Linear)}
        with (folder / _PACKED_FILE).open("wb") as file:
            for weight, offset in _offsets(graph).items():
                if isinstance(weight, Matrix):
                    padding = padded_inputs(weight, bits) - weight.inputs
                    floats = np.pad(linears[weight].floats(stored.weights), [(0, 0), (0, padding)])
                    data = floats.astype(f"float{bits}").tobytes()
                else:
                    data = stored.weights.read(weight).tobytes()
                file.seek(offset)
                file.write(data)

    def open_on(self, device: Device, stored: StoredEncoder, files: BuildFiles) -> GpuEncoder:
        return CudaEncoder(stored, device, files)


class CudaEncoder(GpuEncoder):
    name, takes_batches = "cuda", True

    def __init__(self, stored: StoredEncoder, device: Device, files: BuildFiles) -> None:
        super().__init__(stored, device)
        graph = self.graph
        for kernel, cubin in compiler.cubins_from_json(files.read(_KERNELS_FILE)).items():
            device.load_kernel(kernel, cubin.symbol, cubin.image)
        start = device.allocate(max(files.size(_PACKED_FILE), 1))
        for offset, piece in files.stream(_PACKED_FILE):
            device.upload(start + offset, np.frombuffer(piece, np.uint8))
            device.wait()
        weights: dict[Matrix | Tensor | None, int] = {None: 0}
        weights |= {weight: start + offset for weight, offset in _offsets(graph).items()}
        values = _place_values(graph, self.allocate)
        operands, factors = map(device.allocate, (operand_bytes(graph), 4 * graph.most_rows))
        self._launcher = Launcher(graph, values, weights, operands, factors)
        self.inputs = {name: values[name] for name in graph.inputs}
        self.outputs = {name: values[value] for name, value in graph.outputs.items()}

    def enqueue(self, sequences: int, rows: int) -> None:
        for launch in self._launcher.launches(sequences, rows):
            self.device.launch(launch)


def kernels_of(graph: EncoderGraph) -> set[str]:
    nowhere = Launcher(graph, collections.defaultdict(int), collections.defaultdict(int), 0, 0)
    return {launch.kernel for launch in nowhere.launches(1, graph.row_multiple)}


def _offsets(graph: EncoderGraph) -> dict[Matrix | Tensor, int]:
    """In the packed file. A matrix has its smoothing and its outliers folded in."""
    bits, offsets, end = operand_bits(graph), dict[Matrix | Tensor, int](), 0
    for op in graph.operations:
        fields = (getattr(op, name, None) for name in ("weight", "gain", "bias"))
        for weight in filter(None, fields):
            offsets[weight] = end
            if isinstance(weight, Matrix):
                end += weight.outputs * padded_inputs(weight, bits) * bits // 8
            else:
                end += weight.nbytes
            end += -end % _ALIGNMENT
    return offsets


def _place_values(graph: EncoderGraph, allocate: Callable[[str], int]) -> dict[str, int]:
    """A value takes the place of an earlier one of its size, once nothing needs that."""
    places = {name: allocate(name) for name in graph.inputs}
    free: dict[int, list[int]] = collections.defaultdict(list)
    for op, done in zip(graph.operations, graph.last_reads(), strict=True):
        spare = free[graph.most_bytes(op.output)]
        places[op.output] = spare.pop() if spare else allocate(op.output)
        for name in sorted(done):
            free[graph.most_bytes(name)].append(places[name])
    return places
