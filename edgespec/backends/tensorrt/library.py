"""Importing TensorRT, and its one logger."""

import collections
import functools
import importlib
import logging
import platform
from typing import Any

from edgespec.device.board import DLA_PACKAGE, read_board
from edgespec.device.system_files import system_root
from edgespec.errors import BackendError, first_line

logger = logging.getLogger(__name__)

OTHER_BACKEND = "pass --backend cuda, which runs the same kernels without TensorRT"

MOST_REASON_LENGTH = 600

_OLDEST, _FIRST_UNKNOWN = (10, 3), (12, 0)


def import_tensorrt() -> Any:
    try:
        trt = importlib.import_module("tensorrt")
        version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    # A bare folder of that name imports too, and has no version.
    except (ImportError, OSError, AttributeError) as error:
        raise BackendError(
            f"TensorRT does not load ({first_line(error)}); {_remedy(error)}."
        ) from error
    if not _OLDEST <= version < _FIRST_UNKNOWN:
        raise BackendError(
            f"TensorRT {trt.__version__} is not supported; install 10.3 or a later 10 or 11, as "
            "JetPack 6.1 and later have, or pass --backend cuda."
        )
    return trt


def _remedy(error: Exception) -> str:
    if "libnvdla_compiler" in str(error):
        return f"run `sudo apt install {DLA_PACKAGE}`"
    board = read_board(system_root())
    # A container may hide the board.
    if not board and platform.machine() != "aarch64":
        return "run `pip install '.[tensorrt]'` in edgespec's folder"
    packages = "python3-libnvinfer" + f" {DLA_PACKAGE}" * bool(board and board.needs_dla_compiler)
    # JetPack 6's pip lets the system's packages hide those of a build.
    return (
        f"run `sudo apt install {packages}`, make the virtual environment with "
        "--system-site-packages, and run `pip install -U pip` in it first"
    )


@functools.cache
def tensorrt_logger() -> Any:
    """TensorRT keeps the first logger that it is given, so this lives as long as the process."""
    trt = import_tensorrt()

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: collections.deque[str] = collections.deque(maxlen=16)

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                self.errors.append(message)
            logger.debug("TensorRT: %s", message)

    return Logger()


def create(kind: Any) -> Any:
    """A Builder or a Runtime, or None. The bindings raise TypeError instead, without the reason."""
    try:
        return kind(tensorrt_logger())
    except TypeError:
        return None


def take_error() -> str:
    """TensorRT's calls only return None or False. The reason is in the errors that it logged."""
    errors = tensorrt_logger().errors
    distinct = dict.fromkeys(" ".join(error.split()).rstrip(".") for error in errors)
    errors.clear()
    return ", then ".join(distinct)[:MOST_REASON_LENGTH] or "it gave no reason"
