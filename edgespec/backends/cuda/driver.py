"""The CUDA driver's calls with their status checked, the GPU, and its context."""

import functools
from dataclasses import dataclass
from typing import Any

from edgespec.backends.cuda.bindings import CUDA_12_REMEDY, bindings_major, import_bindings
from edgespec.device.board import Jetson, module_multiprocessors
from edgespec.device.system_files import system_root
from edgespec.errors import BackendError, TooLittleMemoryError, first_line

_OLDEST_CAPABILITY = 80  # mma on fp16, cp.async
_OVERLAP_CAPABILITY = 90  # programmatic dependent launch
_THOR_CAPABILITY = 100
_RESERVED_SHARED_BYTES = 1024  # for each block
# Where a container hides the board: the largest Orin, and Thor.
_ORIN_MULTIPROCESSORS, _THOR_MULTIPROCESSORS = 16, 20


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    #: Those that are on. A Jetson's power mode changes this.
    multiprocessors: int
    module_multiprocessors: int
    #: Of each multiprocessor.
    shared_bytes: int
    l2_bytes: int
    #: Whether it shares the CPU's memory, as on a Jetson.
    integrated: bool

    @staticmethod
    def of(jetson: Jetson) -> "Gpu":
        chip, count = jetson.chip, jetson.multiprocessors
        return Gpu(
            jetson.module, chip.capability, count, count, chip.shared_bytes, chip.l2_bytes, True
        )

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    @property
    def description(self) -> str:
        """The same in every power mode."""
        return f"{self.name}, {self.module_multiprocessors} multiprocessors"

    @property
    def overlaps_kernels(self) -> bool:
        return self.capability >= _OVERLAP_CAPABILITY

    @property
    def is_thor(self) -> bool:
        return self.integrated and self.capability >= _THOR_CAPABILITY

    def block_shared_bytes(self, blocks: int = 1) -> int:
        """The most with which so many blocks fit a multiprocessor."""
        return self.shared_bytes // blocks - _RESERVED_SHARED_BYTES


def call(name: str, *arguments: Any) -> Any:
    """Returns what follows the status: None, one value or a tuple."""
    status, *results = getattr(import_bindings("driver"), name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise TooLittleMemoryError(
            "The GPU's memory ran out; close other programs, lower --context, "
            "or export with --weights int4."
        )
    if int(status):
        raise BackendError(
            f"CUDA failed in {name} with {status.name}; restart the program, and if that happens "
            "again, send the file from `edgespec selftest` with a bug report."
        )
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def driver_version() -> str:
    version = call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


def find_gpu() -> Gpu:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves."""
    _initialise()
    device = call("cuDeviceGet", 0)
    attributes = import_bindings("driver").CUdevice_attribute

    def attribute(name: str) -> int:
        which = getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, device))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    multiprocessors, integrated = attribute("MULTIPROCESSOR_COUNT"), bool(attribute("INTEGRATED"))
    usual = _THOR_MULTIPROCESSORS if capability >= _THOR_CAPABILITY else _ORIN_MULTIPROCESSORS
    gpu = Gpu(
        name=call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace"),
        capability=capability,
        multiprocessors=multiprocessors,
        module_multiprocessors=(
            module_multiprocessors(system_root()) or usual if integrated else multiprocessors
        ),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        integrated=integrated,
    )
    if gpu.capability < _OLDEST_CAPABILITY:
        raise BackendError(
            f"The {gpu.name} is {gpu.architecture}, and the kernels need sm_{_OLDEST_CAPABILITY} "
            "or later; use a Jetson Orin, an RTX 30 or a newer GPU."
        )
    return gpu


@functools.cache
def primary_context() -> Any:
    """It is never released. The last release would reset it, and TensorRT may still hold it."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0))


def _initialise() -> None:
    driver = import_bindings("driver")
    try:
        major = call("cuDriverGetVersion") // 1000
    except BackendError:
        raise
    except Exception as error:  # each version of the bindings has its own type for this
        raise BackendError(
            f"There is no usable NVIDIA driver ({first_line(error)}); install it, or JetPack on "
            "a Jetson, and give a container the NVIDIA runtime."
        ) from error
    if major < bindings_major():
        raise BackendError(
            f"The NVIDIA driver is for CUDA {driver_version()}, which is too old for cuda-bindings "
            f"{bindings_major()}; {CUDA_12_REMEDY}."
        )
    (status,) = driver.cuInit(0)
    if int(status):
        raise BackendError(
            f"CUDA does not start ({status.name}); check CUDA_VISIBLE_DEVICES, reboot after a "
            "driver upgrade, and on a Jetson add this user to the groups video and render."
        )
