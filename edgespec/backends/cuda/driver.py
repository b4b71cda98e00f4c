"""The CUDA driver: the one module that calls it, and checks every status."""

import contextlib
import ctypes
import gc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.cuda.bindings import CUDA_12_REMEDY, bindings_major, import_bindings
from edgespec.errors import BackendError, TooLittleMemoryError, first_line

_OLDEST_CAPABILITY = 80  # mma on fp16, cp.async
_OVERLAP_CAPABILITY = 90  # programmatic dependent launch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    multiprocessors: int
    l2_bytes: int
    #: Whether it shares the CPU's memory, as on a Jetson.
    integrated: bool

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    @property
    def overlaps_kernels(self) -> bool:
        return self.capability >= _OVERLAP_CAPABILITY


def _call(name: str, *arguments: Any) -> Any:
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
    version = _call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


def find_gpu() -> Gpu:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves."""
    _initialise()
    device = _call("cuDeviceGet", 0)
    attributes = import_bindings("driver").CUdevice_attribute

    def attribute(name: str) -> int:
        which = getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", which, device))

    gpu = Gpu(
        name=_call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace"),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        integrated=bool(attribute("INTEGRATED")),
    )
    if gpu.capability < _OLDEST_CAPABILITY:
        raise BackendError(
            f"The {gpu.name} is {gpu.architecture}, and the kernels need sm_{_OLDEST_CAPABILITY} "
            "or later; use a Jetson Orin, an RTX 30 or a newer GPU."
        )
    return gpu


def _initialise() -> None:
    driver = import_bindings("driver")
    try:
        major = _call("cuDriverGetVersion") // 1000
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


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: ctypes.Structure
    #: Whether it may start before the previous kernel ends. See await_previous_kernel().
    overlaps: bool = True


class Device:
    """A stream on the GPU, and all that was made for it. Calls belong inside `current()`.

    It uses the primary context, which TensorRT and the rest of the program share.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._driver = import_bindings("driver")
        self._functions: dict[str, Any] = {}
        self._releases: list[Callable[[], object]] = []
        handle = _call("cuDeviceGet", 0)
        self._context = _call("cuDevicePrimaryCtxRetain", handle)
        self.close = weakref.finalize(self, _release, handle, self._context, self._releases)
        # A daemon thread may still be inside a step at exit.
        self.close.atexit = False
        with self.current():
            flags = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = self._own("cuStreamCreate", "cuStreamDestroy", int(flags))
            # Waiting on this sleeps. Synchronising the stream would spin a core.
            flags = self._driver.CUevent_flags
            blocking = int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING)
            self._event = self._own("cuEventCreate", "cuEventDestroy", blocking)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Any thread may call, and gets its own context back afterwards."""
        if not self.close.alive:
            raise BackendError("This model is closed; load it again.")
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def on_close(self, release: Callable[[], object]) -> None:
        """Releases run in reverse order, once the GPU is idle."""
        self._releases.append(release)

    def free_memory(self) -> int:
        return int(_call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> int:
        """Device memory, filled with zeros."""
        address = int(self._own("cuMemAlloc", "cuMemFree", size))
        _call("cuMemsetD8Async", address, 0, size, self.stream)
        return address

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that a graph can copy. The array must not be touched after `close`."""
        address = int(self._own("cuMemHostAlloc", "cuMemFreeHost", size, 0))
        ctypes.memset(address, 0, size)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """The array must stay alive and unchanged until `wait`."""
        _call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: NDArray[Any], address: int) -> None:
        """The array is filled by the time `wait` returns."""
        _call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)

    def wait(self) -> None:
        _call("cuEventRecord", self._event, self.stream)
        _call("cuEventSynchronize", self._event)

    def load_kernel(self, kernel: str, symbol: str, cubin: bytes, most_shared_bytes: int) -> None:
        module = self._own("cuModuleLoadData", "cuModuleUnload", cubin)
        function = _call("cuModuleGetFunction", module, symbol.encode())
        attribute = self._driver.CUfunction_attribute
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, limit, most_shared_bytes)
        self._functions[kernel] = function

    def launch(self, launch: Launch, stream: int | None = None) -> None:
        driver = self._driver
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = self.stream if stream is None else driver.CUstream(stream)
        if launch.overlaps and self.gpu.overlaps_kernels:
            overlap, names = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        # The driver copies the arguments before it returns, during a capture too.
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(launch.arguments))
        function = self._functions[launch.kernel]
        _call("cuLaunchKernelEx", config, function, ctypes.addressof(pointers), 0)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """A graph of all that `enqueue` puts on the stream, for `replay`."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with _without_collections():
            _call("cuStreamBeginCapture", self.stream, mode)
            try:
                enqueue()
            except BaseException:
                status, graph = self._driver.cuStreamEndCapture(self.stream)
                if not int(status):
                    self._driver.cuGraphDestroy(graph)
                raise
            graph = _call("cuStreamEndCapture", self.stream)
        try:
            return self._own("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        finally:
            self._driver.cuGraphDestroy(graph)

    def replay(self, graph: Any) -> None:
        _call("cuGraphLaunch", graph, self.stream)

    def _own(self, create: str, destroy: str, *arguments: Any) -> Any:
        handle, release = _call(create, *arguments), getattr(self._driver, destroy)
        self.on_close(lambda: release(handle))
        return handle


def _release(handle: Any, context: Any, releases: list[Callable[[], object]]) -> None:
    """Ignores every status: after a fault all calls fail, and that has been reported."""
    driver = import_bindings("driver")
    driver.cuCtxPushCurrent(context)
    driver.cuCtxSynchronize()
    while releases:
        releases.pop()()
    driver.cuCtxPopCurrent()
    driver.cuDevicePrimaryCtxRelease(handle)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Collecting an abandoned model frees GPU memory, which would invalidate a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
