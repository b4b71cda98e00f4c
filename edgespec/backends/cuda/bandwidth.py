"""How fast the GPU can only read: the speed limit of a step."""

import contextlib
import time

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Device, Launch
from edgespec.backends.cuda.layout import divide_up

#: Less than so many times L2 is partly read from there.
L2_MULTIPLE = 4


def read_launch(address: int, size: int, sink: int) -> Launch:
    read = arguments.ReadArguments(address, size // 16, sink)
    grid = (divide_up(size // 16, 512 * 4), 1, 1)
    return Launch("read_memory", grid, 512, 0, read, overlaps=False)


def read_bandwidth(device: Device, address: int, size: int) -> float:
    """Bytes per second. Reads the given memory if that is large enough, and otherwise its own."""
    with contextlib.closing(Device(device.gpu)) as owner, owner.current():
        least, sink = L2_MULTIPLE * device.gpu.l2_bytes, owner.allocate(4)
        if size < least:
            address, size = owner.allocate(least), least
        owner.wait()
        launch = read_launch(address, size, sink)

        def seconds(repeats: int) -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                device.launch(launch)
            device.wait()
            return time.perf_counter() - start

        with device.current():
            seconds(1)
            # Enough repeats that the wait itself does not count.
            repeats = min(max(round(0.05 / seconds(1)), 1), 200)
            return size * repeats / min(seconds(repeats) for _ in range(3))
