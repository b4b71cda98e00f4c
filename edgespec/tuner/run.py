"""Tuning a bundle, and storing the result beside its builds."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.backends.cache import TUNING_FILE, builds_folder, open_backend
from edgespec.backends.check import CHECK_CONTEXT, check_build
from edgespec.backends.cuda import compiler, tuning_file
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.memory import kernels_of
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.plan import Plan
from edgespec.bundle.reader import Bundle
from edgespec.errors import OptionError
from edgespec.storage.cache_lock import using_cache
from edgespec.tuner.candidates import contests, most_demanding
from edgespec.tuner.search import Gain, Search

SECONDS = 90
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Outcome:
    default: Tuning
    tuned: Tuning
    gains: list[Gain]


class TunerBuilder(CudaBuilder):
    """Opens the cuda backend with memory for every candidate. TensorRT makes the same launches."""

    def __init__(self, *, splits: bool) -> None:
        super().__init__(threads=1)
        self._splits = splits

    def beside(self, builds: Path) -> CudaBuilder:
        """An earlier tuning's splitting stays, since changing it would move bits."""
        earlier = tuning_file.read(builds, self.gpu, warns=False)
        return self.with_tuning(earlier and replace(earlier, tuning=None))

    def tunings_for(self, plan: Plan) -> list[Tuning]:
        (start,) = super().tunings_for(plan)
        return [start, *most_demanding(start, self.gpu.module_multiprocessors, splits=self._splits)]

    def search(
        self, backend: GpuBackend, text: list[int], seconds: float, progress: Progress
    ) -> Outcome:
        """Leaves the backend with the tuning that it found."""
        default, search = backend.tuning, Search(backend, text)
        every = list(contests(self.gpu.module_multiprocessors, splits=self._splits))
        tuned = search.run(every, seconds, progress)
        gains = search.gains(default, tuned)
        backend.retune(tuned)
        return Outcome(default, tuned, gains)


def tune_bundle(
    bundle: Bundle, context: int, progress: Progress, seconds: float = SECONDS, splits: bool = False
) -> Outcome:
    """An earlier tuning stays unless this one reproduces the bundle's reference logits."""
    if context < CHECK_CONTEXT:
        raise OptionError(f"Tuning needs a context of {CHECK_CONTEXT} tokens; raise --context.")
    builder = TunerBuilder(splits=splits)
    builder.require_tools()
    with using_cache(bundle.cache):
        with contextlib.closing(open_backend(builder, bundle, context=context)) as backend:
            assert isinstance(backend, GpuBackend)
            outcome = builder.search(
                backend, bundle.manifest.known_answer.prompt, seconds, progress
            )
            check_build(backend, builder, bundle.manifest)
        gpu, plan = builder.gpu, backend.plan
        extra = kernels_of(plan, gpu, [outcome.tuned]) - kernels_of(plan, gpu, [outcome.default])
        cubins = compiler.compile_kernels(extra, gpu.architecture)
        tuning_file.write(builds_folder(bundle.id, bundle.cache), gpu, plan, outcome.tuned, cubins)
    return outcome


def tuning_path(bundle: Bundle) -> Path:
    return builds_folder(bundle.id, bundle.cache) / TUNING_FILE
