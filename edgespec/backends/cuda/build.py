"""Building a bundle for the GPU, and opening the build."""

import contextlib
import hashlib
import inspect
from pathlib import Path

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import MEMORY_REMEDY, Builder, Tolerance
from edgespec.backends.cuda import compiler, driver
from edgespec.backends.cuda.backend import GpuBackend, PlanWalker, Walker
from edgespec.backends.cuda.bindings import CUDA_12_REMEDY
from edgespec.backends.cuda.driver import Device
from edgespec.backends.cuda.memory import ModelMemory, Needs
from edgespec.backends.cuda.packing import GpuPacker, plan_without_weights
from edgespec.backends.cuda.tuning import MOST_SHARED_BYTES
from edgespec.backends.plan import PACKED_FILE, Plan, make_plan
from edgespec.bundle.operators import Graph
from edgespec.bundle.tensors import WeightFile
from edgespec.device.host import require_memory
from edgespec.errors import BackendError, TooLittleMemoryError
from edgespec.files import format_bytes
from edgespec.native.binding import OperatorRecord

_KERNELS_FILE = "kernels.json"
# Kernels, graphs, and allocations rounded up to whole pages.
_WORKING_BYTES = 128 << 20


class CudaBuilder(Builder):
    name = "cuda"

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.gpu = driver.find_gpu()
        self.target = f"{self.name}-{self.gpu.architecture}"
        self.key = {
            "GPU": f"{self.gpu.name}, {self.gpu.multiprocessors} multiprocessors",
            "CUDA driver": driver.driver_version(),
            "kernel source": _digest(*compiler.kernel_sources().values()),
            "launch code": digest_of_package(__file__),
        }

    def require_tools(self) -> None:
        """The bindings take the newest NVRTC that is installed, whatever their own version."""
        nvrtc, supported = compiler.nvrtc_version(), driver.driver_version()
        if int(nvrtc.split(".")[0]) > int(supported.split(".")[0]):
            raise BackendError(
                f"The NVIDIA driver is for CUDA {supported}, which is too old for NVRTC {nvrtc}; "
                f"{CUDA_12_REMEDY}."
            )

    def tolerance(self, weights: str) -> Tolerance:
        # Activations are fp16, which rounds them about a twentieth as much as int8 does.
        return Tolerance(0.001) if weights == "fp32" else Tolerance(0.003, 0.4)

    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        needs = Needs.of(plan_without_weights(graph), self.gpu, context)
        with contextlib.closing(Device(self.gpu)) as device, device.current():
            _require_memory(device, weight_bytes + needs.total_bytes, context)

    def write(self, graph: Graph, weights: WeightFile, folder: Path) -> None:
        self.require_tools()
        kernels = Needs.of(plan_without_weights(graph), self.gpu, context=1).kernels
        cubins = compiler.compile_kernels(kernels, self.gpu.architecture)
        (folder / _KERNELS_FILE).write_text(compiler.cubins_to_json(cubins))
        with (folder / PACKED_FILE).open("wb") as file:
            plan = make_plan(graph, GpuPacker(weights, file))
        plan.write(folder)
        self._write_walker(plan, folder)

    def open(self, files: BuildFiles, context: int) -> GpuBackend:
        plan, cubins = Plan.read(files), compiler.cubins_from_json(files.read(_KERNELS_FILE))
        needs, device = Needs.of(plan, self.gpu, context), Device(self.gpu)
        try:
            with device.current():
                _require_memory(device, files.size(PACKED_FILE) + needs.total_bytes, context)
                for kernel, cubin in cubins.items():
                    device.load_kernel(kernel, cubin.symbol, cubin.image, MOST_SHARED_BYTES)
                memory = ModelMemory(device, plan, needs, files)
                walker = self._open_walker(device, plan, needs, memory, files)
                return GpuBackend(device, plan, memory, walker, context, self.dense_experts)
        except BaseException:
            device.close()
            raise

    def _write_walker(self, plan: Plan, folder: Path) -> None:
        """The plan is all that PlanWalker needs."""

    def _open_walker(
        self, device: Device, plan: Plan, needs: Needs, memory: ModelMemory, files: BuildFiles
    ) -> Walker:
        return PlanWalker(device, plan, needs, memory)


def digest_of_package(module_file: str) -> str:
    """Layouts and launches are decided in Python, so a build is stale when that code changes."""
    own = sorted(Path(module_file).parent.glob("*.py"))
    shared = [Path(inspect.getfile(part)) for part in (Plan, OperatorRecord)]
    return _digest(*(path.read_bytes() for path in own + shared))


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def _require_memory(device: Device, size: int, context: int) -> None:
    needed, purpose = size + _WORKING_BYTES, f"The weights and a context of {context} tokens"
    # On a Jetson, CUDA counts the page cache as used.
    if device.gpu.integrated:
        require_memory(needed, purpose, MEMORY_REMEDY)
    elif needed > (free := device.free_memory()):
        raise TooLittleMemoryError(
            f"{purpose} need {format_bytes(needed)} of GPU memory, but only {format_bytes(free)} "
            f"is free; close other programs, or {MEMORY_REMEDY}."
        )
