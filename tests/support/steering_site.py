"""The virtual machine's `sitecustomize`: before each step, the service obeys a file.

hold: wait. fail: raise.
"""

import time
from pathlib import Path

from wrapping import before_each_cpu_step

from edgespec.errors import BackendError

ORDER = Path(__file__).with_name("order")


def obey():
    while (order := ORDER.read_text().strip()) == "hold":
        time.sleep(0.2)
    if order == "fail":
        raise BackendError("CUDA failed with CUDA_ERROR_ILLEGAL_ADDRESS; restart the program.")


before_each_cpu_step(obey)
