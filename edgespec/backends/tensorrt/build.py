"""Building a TensorRT engine beside the packed weights, and opening it."""

import hashlib
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from edgespec.backends.build_files import BuildFiles, DamagedBuildError
from edgespec.backends.builder import Builder, Sharing
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.executor import Executor
from edgespec.backends.cuda.memory import MemoryPlan, ModelMemory
from edgespec.backends.cursor import LoanError
from edgespec.backends.plan import Plan
from edgespec.backends.tensorrt import builder_process
from edgespec.backends.tensorrt.builder_process import FAILURE, PROGRESS
from edgespec.backends.tensorrt.library import MOST_REASON_LENGTH, OTHER_BACKEND, import_tensorrt
from edgespec.bundle.graph import Graph, Taps
from edgespec.device.host import require_memory
from edgespec.errors import BackendError, EdgespecError, InterruptedBuildError, first_line

logger = logging.getLogger(__name__)

GRAPH_FILE = "engine.onnx"
ENGINE_FILE = "engine.plan"
# An estimate: the builder's own libraries. It runs before the weights are loaded.
_BUILDER_BYTES = 1500 << 20
_PROGRESS_INTERVAL_S = 5.0
_TAPS_MARK = "-taps-"


class TensorRtBuilder(CudaBuilder):
    name = "tensorrt"
    remembers_failures = True

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.key["TensorRT version"] = import_tensorrt().__version__

    def with_taps(self, taps: Taps) -> Builder:
        return self._named_after_its_taps(super().with_taps(taps))

    def with_sharing(self, sharing: Sharing) -> Builder:
        return self._named_after_its_taps(super().with_sharing(sharing))

    def _named_after_its_taps(self, twin: Builder) -> Builder:
        """They are nodes of the engine, so each choice of them has a build of its own."""
        taps, twin.target = twin.taps, twin.target.partition(_TAPS_MARK)[0]
        if taps.layers and not twin.sharing:
            digest = hashlib.sha256(repr((taps.layers, taps.scale)).encode()).hexdigest()
            twin.target += _TAPS_MARK + digest[:8]
        return twin

    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        require_memory(
            _BUILDER_BYTES, "TensorRT's builder and its libraries", "pass --backend cuda"
        )
        super().require_memory(graph, weight_bytes, context)

    def open(self, files: BuildFiles, context: int) -> GpuBackend:
        try:
            return super().open(files, context)
        except (EdgespecError, DamagedBuildError, LoanError, OSError):
            raise
        # The bindings of an untried version may raise anything, and `auto` must still fall back.
        except Exception as error:
            raise BackendError(
                f"TensorRT failed with {type(error).__name__} ({first_line(error)}); "
                f"{OTHER_BACKEND}, and report a bug."
            ) from error

    def _write_executor(self, plan: Plan, folder: Path) -> None:
        # Importing onnx is slow, and a cached build does without it.
        from edgespec.backends.tensorrt.engine_graph import engine_graph

        (folder / GRAPH_FILE).write_bytes(engine_graph(plan).SerializeToString())
        build_engine(folder / GRAPH_FILE, folder / ENGINE_FILE)

    def _open_executor(
        self, device: Device, plan: Plan, sizes: MemoryPlan, memory: ModelMemory, files: BuildFiles
    ) -> Executor:
        # Importing the plugins needs TensorRT.
        from edgespec.backends.tensorrt.executor import EngineExecutor

        return EngineExecutor(device, plan, memory, files.read(ENGINE_FILE))


def build_engine(graph: Path, engine: Path, *encoder_rows: int) -> None:
    """For an encoder, the least, the usual and the most rows follow."""
    logger.info("TensorRT is building the engine.")
    paths = [str(path.resolve()) for path in (graph, engine)]
    # The child must find the modules that this process found, wherever it was started.
    search_path = os.pathsep.join(str(Path(folder).resolve()) for folder in sys.path)
    failure, last_line, shown = None, "", time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", builder_process.__name__, *paths, *map(str, encoder_rows)],
        cwd="/",
        env=os.environ | {"PYTHONPATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as child:
        try:
            for line in map(str.strip, child.stdout or ()):
                logger.debug("%s", line)
                if line.startswith(FAILURE):
                    failure = line.removeprefix(FAILURE)
                elif not line.startswith(PROGRESS):
                    last_line = line or last_line
                elif time.monotonic() - shown >= _PROGRESS_INTERVAL_S:
                    logger.info("TensorRT: %s", line.removeprefix(PROGRESS))
                    shown = time.monotonic()
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise _build_failure(
            child.returncode, (failure or last_line)[:MOST_REASON_LENGTH].rstrip(".")
        )


def _build_failure(status: int, reason: str) -> BackendError:
    if status == -signal.SIGKILL:
        return BackendError(
            f"TensorRT's builder was killed, most likely for lack of memory; close other "
            f"programs, or {OTHER_BACKEND}."
        )
    if -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        return InterruptedBuildError("TensorRT's builder was stopped; start it again.")
    if status < 0:
        problem = f"crashed with {signal.strsignal(-status)}"
    else:
        problem = "could not build the engine"
    details = f" ({reason})" if reason else ""
    return BackendError(
        f"TensorRT's builder {problem}{details}; {OTHER_BACKEND}, and report a bug."
    )
