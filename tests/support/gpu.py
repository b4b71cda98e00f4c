"""The GPU of the tests: a real one where there is one, and otherwise kernels/emulator."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import struct

import pytest

from edgespec.backends.cuda.compiler import Cubin
from edgespec.device.host import has_nvidia_gpu
from edgespec.native import binding
from tests.support import targets

# A process can load only one libcuda.so.1.
IS_EMULATED = not has_nvidia_gpu() or bool(os.environ.get("EDGESPEC_TEST_EMULATOR"))
COUNTERS = (
    *("graph_launches", "direct_launches", "host_waits", "spinning_waits", "polls"),
    *("downloaded_bytes", "loaded_bytes", "watched_bytes", "mma", "context_resets"),
)


class Emulator:
    def __init__(self):
        self.path = targets.build("host", "emulator").with_name("libcuda.so.1")
        # From now on, whoever opens libcuda.so.1 gets this.
        self._library = ctypes.CDLL(str(self.path))
        self._library.es_emulator_variable.restype = ctypes.POINTER(ctypes.c_int64)
        self._library.es_emulator_fault.restype = ctypes.c_char_p

    def __getitem__(self, name):
        return self._library.es_emulator_variable(name.encode())[0]

    def __setitem__(self, name, value):
        self._library.es_emulator_variable(name.encode())[0] = value

    @contextlib.contextmanager
    def restoring_settings(self):
        self._library.es_emulator_reset()
        try:
            yield self
        finally:
            self._library.es_emulator_reset()

    @contextlib.contextmanager
    def counting(self):
        """Yields a dictionary, which afterwards holds what each counter gained in the block."""
        gained = {name: self[name] for name in COUNTERS}
        yield gained
        gained |= {name: self[name] - before for name, before in gained.items()}

    def delete_line(self, file, line):
        self._library.es_emulator_delete_line(file.encode(), line)

    def take_fault(self):
        fault = self._library.es_emulator_fault().decode()
        self._library.es_emulator_forget_fault()
        return fault

    def environment(self):
        """For a child process."""
        folders = [str(self.path.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def cubin_without_code(kernel, _architecture):
    """An ELF header for the machine type CUDA, and the kernel's mangled name."""
    name, *numbers = re.findall(r"\w+", kernel)
    end = f"I{''.join(f'Li{number}E' for number in numbers)}EEvv" if numbers else "Ev"
    symbol = f"_ZN8edgespec{len(name)}{name}{end}"
    header = struct.pack("<4s14xH20xQ16x", b"\x7fELF", 190, 64 + len(symbol))
    return Cubin(symbol, header + symbol.encode())


@functools.cache
def emulator():
    if not IS_EMULATED:
        pytest.skip("needs the emulator; set EDGESPEC_TEST_EMULATOR=1 to use it beside a GPU")
    if "avx2" not in binding.supported_isas():
        pytest.skip(f"the emulator needs AVX2, which this {platform.machine()} CPU lacks")
    return Emulator()
