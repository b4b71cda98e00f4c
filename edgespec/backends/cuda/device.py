"""A stream on the GPU, with its memory, kernels and graphs."""

import contextlib
import ctypes
import gc
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.cuda import allocation
from edgespec.backends.cuda.bindings import import_bindings
from edgespec.backends.cuda.driver import Gpu, call, primary_context
from edgespec.errors import BackendError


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

    By default it uses the primary context, which TensorRT and the rest of the program share.
    """

    def __init__(self, gpu: Gpu, context: Any = None, owner: "Device | None" = None) -> None:
        self.gpu, self._owner = gpu, owner
        self._driver = import_bindings("driver")
        self._functions: dict[str, Any] = dict(owner._functions) if owner else {}
        self._releases: list[Callable[[], object]] = []
        self._context: Any = context or primary_context()
        self.close = weakref.finalize(self, _release, self._context, self._releases)
        # A daemon thread may still be inside a step at exit.
        self.close.atexit = False
        with self.current():
            flags = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream: Any = (
                owner.stream
                if owner
                else self._own("cuStreamCreate", "cuStreamDestroy", int(flags))
            )
            # Waiting on this sleeps. Synchronising the stream would spin a core.
            flags = self._driver.CUevent_flags
            blocking = int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING)
            self._event = self._own("cuEventCreate", "cuEventDestroy", blocking)

    def beside(self) -> "Device":
        """On this stream and with its kernels, but with memory and graphs of its own."""
        with self.current():
            other = Device(self.gpu, self._context, owner=self)
        self.on_close(other.close)
        return other

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Any thread may call, and gets its own context back afterwards."""
        if not self.close.alive:
            raise BackendError("This model is closed; load it again.")
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def on_close(self, release: Callable[[], object]) -> None:
        """Releases run in reverse order, once the GPU is idle."""
        self._releases.append(release)

    def free_memory(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> int:
        """Device memory, filled with zeros."""
        address = allocation.allocate(self.gpu, size, self.on_close)
        call("cuMemsetD8Async", address, 0, size, self.stream)
        return address

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that a graph can copy. The array must not be touched after `close`."""
        address = int(self._own("cuMemHostAlloc", "cuMemFreeHost", size, 0))
        ctypes.memset(address, 0, size)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """The array must stay alive and unchanged until `wait`."""
        call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: NDArray[Any], address: int) -> None:
        """The array is filled by the time `wait` returns."""
        call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)

    def wait(self, spin_s: float = 0.0) -> None:
        """Polls for up to `spin_s`, and then sleeps."""
        call("cuEventRecord", self._event, self.stream)
        end = time.perf_counter() + spin_s
        while time.perf_counter() < end and int(self._driver.cuEventQuery(self._event)[0]):
            pass
        call("cuEventSynchronize", self._event)

    def load_kernel(self, kernel: str, symbol: str, cubin: bytes) -> None:
        module = self._own("cuModuleLoadData", "cuModuleUnload", cubin)
        function = call("cuModuleGetFunction", module, symbol.encode())
        attribute = self._driver.CUfunction_attribute
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, limit, self.gpu.block_shared_bytes())
        self._functions[kernel] = function

    @property
    def kernels(self) -> set[str]:
        """Those that are loaded."""
        return set(self._functions)

    def resident_blocks(self, launch: Launch) -> int:
        """How many fit a multiprocessor at once."""
        sizes = self._functions[launch.kernel], launch.threads, launch.shared_bytes
        return int(call("cuOccupancyMaxActiveBlocksPerMultiprocessor", *sizes))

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
        call("cuLaunchKernelEx", config, function, ctypes.addressof(pointers), 0)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """A graph of all that `enqueue` puts on the stream, for `replay`."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with _without_collections():
            call("cuStreamBeginCapture", self.stream, mode)
            try:
                enqueue()
            except BaseException:
                status, graph = self._driver.cuStreamEndCapture(self.stream)
                if not int(status):
                    self._driver.cuGraphDestroy(graph)
                raise
            graph = call("cuStreamEndCapture", self.stream)
        try:
            return self._own("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        finally:
            self._driver.cuGraphDestroy(graph)

    def replay(self, graph: Any) -> None:
        call("cuGraphLaunch", graph, self.stream)

    def _own(self, create: str, destroy: str, *arguments: Any) -> Any:
        handle, release = call(create, *arguments), getattr(self._driver, destroy)
        self.on_close(lambda: release(handle))
        return handle


def _release(context: Any, releases: list[Callable[[], object]]) -> None:
    """Ignores every status: after a fault all calls fail, and that has been reported."""
    driver = import_bindings("driver")
    driver.cuCtxPushCurrent(context)
    driver.cuCtxSynchronize()
    while releases:
        releases.pop()()
    driver.cuCtxPopCurrent()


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
