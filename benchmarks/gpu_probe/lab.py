"""Opens random models on the GPU. Kernels and packed weights are made once for all stages."""

import contextlib
import fcntl
import os
import pickle
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from benchmarks.gpu_probe.sizes import REAL, REHEARSAL
from benchmarks.gpu_probe.stages import Settings
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import code_digest
from edgespec.backends.cuda import compiler
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.compiler import Cubin
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.memory import kernels_of
from edgespec.backends.cuda.packing import plan_of
from edgespec.bundle.graph import Graph
from edgespec.selftest.random_model import RandomModel

Value = TypeVar("Value")

BITS = 4
_MOST_COMPILERS = 16


def cubins_folder(work: Path) -> Path:
    return work / f"cubins-{compiler.nvrtc_version()}-{compiler.source_digest()[:16]}"


class Lab(CudaBuilder):
    def __init__(self, settings: Settings) -> None:
        super().__init__(threads=1)
        self.sizes = REHEARSAL if settings.is_rehearsal else REAL
        self.work = Path(settings.work)
        self._models = self.work / f"models-{code_digest()[:16]}"

    def cubins(self, kernels: Iterable[str]) -> dict[str, Cubin]:
        folder, architecture, names = cubins_folder(self.work), self.gpu.architecture, [*kernels]

        def compiled(kernel: str) -> Cubin:
            return _made_once(
                folder / f"{kernel}-{architecture}",
                lambda: compiler.compile_kernels([kernel], architecture)[kernel],
            )

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
            return dict(sorted(zip(names, pool.map(compiled, names), strict=True)))

    def write(self, graph: Graph, folder: Path) -> None:
        plan = plan_of(graph, self._target_plan)
        plan.write(folder)
        cubins = self.cubins(kernels_of(plan, self.gpu, self.tunings_for(plan)))
        (folder / "kernels.json").write_text(compiler.cubins_to_json(cubins))

    def model(self, name: str) -> RandomModel:
        def make() -> RandomModel:
            folder = _emptied(self._models / name / "weights")
            return self.sizes.shapes[name].model(folder, BITS, self.cache_bytes)

        return _made_once(self._models / name / "model", make)

    def files(self, name: str) -> BuildFiles:
        model = self.model(name)

        def pack() -> BuildFiles:
            folder = _emptied(self._models / name / "packed")
            self.pack(model.graph, model.weights, folder)
            return BuildFiles.of(folder)

        # The launches, and so the kernels, depend on the GPU that they are made for.
        own = _emptied(self._models / name / f"launches-{os.getpid()}")
        self.write(model.graph, own)
        return _made_once(self._models / name / "checksums", pack) | BuildFiles.of(own)

    def opened(self, name: str) -> "contextlib.closing[GpuBackend]":
        return contextlib.closing(self.open(self.files(name), self.sizes.capacity))

    @contextlib.contextmanager
    def device_with(self, kernel: str) -> Iterator[Device]:
        cubin = self.cubins([kernel])[kernel]
        with contextlib.closing(self._device()) as device, device.current():
            device.load_kernel(kernel, cubin.symbol, cubin.image)
            yield device


def _made_once(path: Path, make: Callable[[], Value]) -> Value:
    """Other processes wait for the first. One that is killed leaves nothing half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            scratch = path.with_name(f".{path.name}")
            scratch.write_bytes(pickle.dumps(make()))
            scratch.replace(path)
    value: Value = pickle.loads(path.read_bytes())
    return value


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
