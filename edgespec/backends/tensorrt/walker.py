"""Running an engine, on memory that is ours."""

from typing import Any

from edgespec.backends.build_files import DamagedBuildError
from edgespec.backends.cuda.backend import Walker
from edgespec.backends.cuda.driver import Device
from edgespec.backends.cuda.memory import ModelMemory, Needs, weight_offsets
from edgespec.backends.cuda.tuning import STEP_ROWS
from edgespec.backends.plan import Plan
from edgespec.backends.tensorrt import plugins, tensors
from edgespec.backends.tensorrt.library import (
    OTHER_BACKEND,
    import_tensorrt,
    take_error,
    tensorrt_logger,
)
from edgespec.errors import BackendError


class EngineWalker(Walker):
    """Has a context for each CUDA graph, as NVIDIA advises. They share their activations."""

    name = "tensorrt"
    # The first run after a change of shape may allocate and synchronise.
    needs_warm_up = True

    def __init__(
        self, device: Device, plan: Plan, needs: Needs, memory: ModelMemory, serialised: bytes
    ) -> None:
        trt = import_tensorrt()
        self._device, self._operators = device, len(plan.operators)
        # Each must be destroyed before those made earlier, and while the device is current.
        objects: list[Any] = [trt.Runtime(tensorrt_logger())]
        self._contexts: dict[int, Any] = {}
        contexts = self._contexts

        def release() -> None:
            contexts.clear()
            while objects:
                objects.pop()

        device.on_close(release)
        engine = objects[0].deserialize_cuda_engine(serialised)
        if engine is None:
            raise DamagedBuildError(f"TensorRT cannot load its engine: {take_error()}")
        objects.append(engine)
        activation_bytes = max(engine.device_memory_size_v2, 1)
        activations = device.allocate(activation_bytes)

        caches = {tensors.cache_name(layer): at for layer, at in enumerate(memory.caches)}
        offsets = {offset for op in plan.operators for offset in weight_offsets(op).values()}
        addresses = {
            tensors.ROWS: memory.step,
            "step": memory.step,
            "scratch": memory.scratch,
            "logits": memory.logits,
            "predictions": memory.predictions,
            **caches,
            **{tensors.weight_name(offset): memory.weights + offset for offset in offsets},
        }
        self._bound = set(addresses.values())
        for rows in STEP_ROWS:
            strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = contexts[rows] = engine.create_execution_context(strategy)
            _require(context is not None, "create a context")
            lengths = {tensors.ROWS: rows} | dict.fromkeys(caches, needs.capacity)
            for name, length in lengths.items():
                _require(context.set_input_shape(name, (length,)), f"give {name} {length} entries")
            for name, address in addresses.items():
                _require(context.set_tensor_address(name, address), f"bind {name}")
            context.set_device_memory(activations, activation_bytes)

    def enqueue(self, rows: int, dense_experts: bool) -> None:
        with plugins.launching_on(self._device, self._bound, dense_experts) as execution:
            has_run = self._contexts[rows].execute_async_v3(int(self._device.stream))
        _require(has_run and execution.enqueued == self._operators, "run every operator once")


def _require(holds: bool, action: str) -> None:
    if not holds:
        raise BackendError(
            f"TensorRT did not {action} ({take_error()}); {OTHER_BACKEND}, and report a bug."
        )
