"""Building a bundle for the GPU, and opening the build."""

import contextlib
import copy
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import MEMORY_REMEDY, Builder, Footprint, Tolerance, code_digest
from edgespec.backends.cuda import compiler, driver, kv_cache, tuning_file
from edgespec.backends.cuda.allocation import DROP_CACHES
from edgespec.backends.cuda.backend import GpuBackend, as_gpu
from edgespec.backends.cuda.bindings import CUDA_12_REMEDY
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.executor import Executor, PlanExecutor
from edgespec.backends.cuda.memory import Duties, MemoryPlan, ModelMemory, kernels_of
from edgespec.backends.cuda.operators import GPU_OPERATORS
from edgespec.backends.cuda.packing import GpuPacker, plan_of
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.cuda.tuning_file import Tuned
from edgespec.backends.cursor import check_state_columns
from edgespec.backends.plan import PACKED_FILE, Plan, make_plan
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Operator
from edgespec.bundle.tensors import WeightFile
from edgespec.device.host import drop_page_cache, require_memory, total_memory
from edgespec.errors import BackendError, TooLittleMemoryError
from edgespec.storage.disk import format_bytes
from edgespec.tree import MAX_TREE_ROWS

logger = logging.getLogger(__name__)

_KERNELS_FILE = "kernels.json"
# Kernels, graphs, and allocations rounded up to whole pages.
_WORKING_BYTES = 128 << 20
# A draft head's program has few operators, and finds most kernels loaded.
_PROGRAM_WORKING_BYTES = 32 << 20


class CudaBuilder(Builder):
    name = "cuda"
    weights_target = "weights-gpu"
    options = (
        *("TreeAttention.window", "TreeAttention.bidirectional"),
        *("TreeAttention.value_norm", "TreeAttention.output_gate"),
        *("Linear.gelu", "SparseExperts.gelu", "Head.soft_cap"),
        *("Norm.groups", "Norm.residual_scale"),
        *("TreeAttention.mutual_images", "TreeAttention.shifts"),
    )
    tuned: Tuned | None = None

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.gpu = gpu = driver.find_gpu()
        self.cache_bytes = gpu.l2_bytes
        self.target = f"{self.name}-{gpu.architecture}"
        self.key = {
            "GPU": gpu.description,
            "CUDA driver": driver.driver_version(),
            "kernel source": compiler.source_digest(),
            "code": code_digest(),
            "splitting": str(gpu.module_multiprocessors),
        }

    def beside(self, builds: Path) -> "CudaBuilder":
        return self.with_tuning(tuning_file.read(builds, self.gpu))

    def tuned_for(self, graph: Graph, every_build: Path) -> "CudaBuilder":
        return self.with_tuning(tuning_file.find_for_sizes(every_build, self.gpu, plan_of(graph)))

    def with_tuning(self, tuned: Tuned | None) -> "CudaBuilder":
        twin = copy.copy(self)
        splitting = tuned.split_multiprocessors if tuned else self.gpu.module_multiprocessors
        twin.tuned, twin.key = tuned, self.key | {"splitting": str(splitting)}
        twin.tuning_label = tuned.label if tuned else ""
        return twin

    def tunings_for(self, plan: Plan) -> list[Tuning]:
        """Those that the backend has memory for. It starts with the first."""
        tuning = Tuning.default(self.gpu, bool(plan.experts))
        if self.sharing and not plan.is_ordinary_model:
            # The target's tuning has kernels only for the target's matrices.
            tuning = replace(tuning, spin_s=as_gpu(self.sharing.target).tuning.spin_s)
        elif self.tuned:
            tuning = self.tuned.over(tuning)
        if plan.is_bidirectional:
            steps = {rows: step for rows, step in tuning.steps.items() if rows <= MAX_TREE_ROWS}
            tuning = replace(tuning, steps=steps, prefill_rows=MAX_TREE_ROWS)
        return [tuning]

    def require_tools(self) -> None:
        """The bindings take the newest NVRTC that is installed, whatever their own version."""
        nvrtc, supported = compiler.nvrtc_version(), driver.driver_version()
        if int(nvrtc.split(".")[0]) > int(supported.split(".")[0]):
            raise BackendError(
                f"The NVIDIA driver is for CUDA {supported}, which is too old for NVRTC {nvrtc}; "
                f"{CUDA_12_REMEDY}."
            )

    def operators(self) -> Collection[type[Operator]]:
        return GPU_OPERATORS

    def tolerance(self, weights: str) -> Tolerance:
        # Activations are fp16, which rounds them about a twentieth as much as int8 does.
        return Tolerance(0.001) if weights == "fp32" else Tolerance(0.003, 0.4)

    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        sizes = self._sizes(self._with_own_taps(plan_of(graph, self._target_plan)), context)
        with contextlib.closing(self._device()) as device, device.current():
            _require_memory(device, weight_bytes + _bytes_besides_weights(sizes), context)

    def write(self, graph: Graph, folder: Path) -> None:
        plan = plan_of(graph, self._target_plan)
        plan.write(folder)
        self._write_executor(self._with_own_taps(plan), folder)
        kernels = kernels_of(plan, self.gpu, [Tuning.default(self.gpu, bool(plan.experts))])
        cubins = compiler.compile_kernels(kernels, self.gpu.architecture)
        (folder / _KERNELS_FILE).write_text(compiler.cubins_to_json(cubins))

    def pack(self, graph: Graph, weights: WeightFile, folder: Path) -> None:
        with (folder / PACKED_FILE).open("wb") as file:
            make_plan(graph, GpuPacker(weights, file), self._target_plan)

    def forget_pages(self, weights: WeightFile) -> None:
        if self.gpu.integrated:
            drop_page_cache(weights.path)

    def open(self, files: BuildFiles, context: int) -> GpuBackend:
        plan = self._with_own_taps(Plan.read(files))
        cubins = compiler.cubins_from_json(files.read(_KERNELS_FILE))
        cubins |= self.tuned.cubins if self.tuned else {}
        target = as_gpu(self.sharing.target) if self.sharing else None
        if target:
            check_state_columns(plan.state_width, target.memory.state_width)
        loans = [(as_gpu(each), n) for each, n in self.sharing.caches] if self.sharing else []
        offers = [(lender.caches_to_lend(), count) for lender, count in loans]
        lent = kv_cache.borrowed_caches(plan, offers)
        sizes, device = (
            self._sizes(plan, context),
            target.device.beside() if target else self._device(),
        )
        try:
            with device.current():
                _require_memory(
                    device, files.size(PACKED_FILE) + _bytes_besides_weights(sizes), context
                )
                for kernel in sorted(cubins.keys() - device.kernels):
                    device.load_kernel(kernel, cubins[kernel].symbol, cubins[kernel].image)
                memory = ModelMemory(
                    device, plan, sizes, files, target.memory if target else None, lent
                )
                backend = GpuBackend(
                    device,
                    plan,
                    memory,
                    self._open_executor(device, plan, sizes, memory, files),
                    context,
                    self.dense_experts,
                    self.tunings_for(plan)[0],
                    chooses_tokens=sizes.duties.chooses_tokens,
                    lenders=[lender for lender, _ in loans],
                )
        except BaseException:
            device.close()
            raise
        backend.is_tuned = bool(self.tuned and self.tuned.tuning and sizes.duties.chooses_tokens)
        return backend

    @property
    def _target_plan(self) -> Plan | None:
        return as_gpu(self.sharing.target).plan if self.sharing else None

    def _with_own_taps(self, plan: Plan) -> Plan:
        return plan if self.sharing else plan.with_taps(self.taps)

    def _sizes(self, plan: Plan, context: int) -> MemoryPlan:
        duties = Duties(state_width=max(self.taps.width, plan.state_width))
        if self.sharing:
            duties = Duties(0, not self.sharing.caches, chooses_tokens=plan.is_ordinary_model)
        tunings = self.tunings_for(plan)
        return MemoryPlan.of(plan, self.gpu, context, tunings, self.dense_experts, duties)

    def _device(self) -> Device:
        return Device(self.gpu)

    def _write_executor(self, plan: Plan, folder: Path) -> None:
        """The plan is all that PlanExecutor needs."""

    def _open_executor(
        self, device: Device, plan: Plan, sizes: MemoryPlan, memory: ModelMemory, files: BuildFiles
    ) -> Executor:
        return PlanExecutor(device, plan, sizes, memory)


def gpu_footprint(plan: Plan, packed_bytes: int, gpu: driver.Gpu, context: int) -> Footprint:
    """What `open` asks for, without tuning. It needs no driver."""
    tunings = [Tuning.default(gpu, bool(plan.experts))]
    sizes = MemoryPlan.of(plan, gpu, context, tunings, duties=Duties(plan.state_width))
    pairs = zip(plan.with_caches, sizes.cache_bytes, strict=True)
    kv_cache = sum(size for op, size in pairs if not op.kind.is_recurrent)
    return Footprint(packed_bytes, kv_cache, sizes.total_bytes - kv_cache + _WORKING_BYTES)


def _bytes_besides_weights(sizes: MemoryPlan) -> int:
    working = _WORKING_BYTES if sizes.duties.chooses_tokens else _PROGRAM_WORKING_BYTES
    return sizes.total_bytes + working


def _require_memory(device: Device, needed: int, context: int) -> None:
    purpose = f"The weights and a context of {context} tokens"
    # On a Jetson, CUDA counts the page cache as used.
    if device.gpu.integrated:
        try:
            require_memory(needed, purpose, MEMORY_REMEDY)
        except TooLittleMemoryError as error:
            if not device.gpu.is_thor or needed > total_memory():
                raise
            logger.warning(
                "%s. Thor does not count what its GPU has freed, so this is tried anyway; `%s` "
                "returns that memory.",
                str(error).partition(";")[0],
                DROP_CACHES,
            )
    elif needed > (free := device.free_memory()):
        raise TooLittleMemoryError(
            f"{purpose} need {format_bytes(needed)} of GPU memory, but only {format_bytes(free)} "
            f"is free; close other programs, or {MEMORY_REMEDY}."
        )
