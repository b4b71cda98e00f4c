"""Running an engine, on memory that is ours."""

from typing import Any

from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.executor import Executor
from edgespec.backends.cuda.kv_cache import cache_numbers
from edgespec.backends.cuda.layout import FLOAT_BYTES
from edgespec.backends.cuda.memory import ModelMemory
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.plan import Plan
from edgespec.backends.tensorrt import plugins, tensors
from edgespec.backends.tensorrt.library import OTHER_BACKEND, create, import_tensorrt, take_error
from edgespec.errors import BackendError
from edgespec.tree import MAX_CHUNK_ROWS


class EngineExecutor(Executor):
    """Has a context for each CUDA graph, as NVIDIA advises. They share their activations."""

    name = "tensorrt"
    # The first run after a change of shape may allocate and synchronise.
    needs_warm_up = True

    def __init__(self, device: Device, plan: Plan, memory: ModelMemory, serialised: bytes) -> None:
        self._device, self._capacity = device, memory.capacity
        self._operators = list(zip(plan.operators, memory.links, strict=True))
        # Each must be destroyed before those made earlier, and while the device is current. So
        # only this list holds them, and no variable that a traceback could keep.
        self._objects = objects = [create(import_tensorrt().Runtime)]
        self._contexts: dict[int, int] = {}

        def release() -> None:
            while objects:
                objects.pop()

        device.on_close(release)
        _require(objects[0] is not None, "start")
        objects.append(objects[0].deserialize_cuda_engine(serialised))
        _require(objects[1] is not None, "load its engine")
        size = max(objects[1].device_memory_size_v2, 1)
        self._activations = device.allocate(size), size

        users = {
            n: op
            for op, n in zip(plan.operators, cache_numbers(plan), strict=True)
            if n is not None
        }
        self._kv_caches = [
            tensors.cache_name(n) for n, op in users.items() if not op.kind.is_recurrent
        ]
        offsets = {each.offset for op in plan.operators for each in op.weights.values()}
        self._addresses = {
            tensors.ROWS: memory.step,
            "step": memory.step,
            "scratch": memory.scratch,
            **{tensors.cache_name(n): memory.caches[n] for n in users},
            **{tensors.weight_name(offset): memory.address_of(offset) for offset in offsets},
        }
        if plan.state_width:
            self._addresses["states"] = memory.states
        if plan.vocab_size:
            self._addresses |= {"logits": memory.logits, "predictions": memory.predictions}
        else:
            floats = MAX_CHUNK_ROWS * tensors.output_width(plan.operators[-1])
            self._addresses[tensors.LAST] = device.allocate(FLOAT_BYTES * floats)

    def enqueue(self, shape: StepShape) -> None:
        if shape.rows not in self._contexts:
            self._contexts[shape.rows] = self._add_context(shape.rows)
        bound, index = set(self._addresses.values()), self._contexts[shape.rows]
        execution = plugins.Execution(self._device, bound, self._operators, shape)
        with plugins.launching_on(execution):
            has_run = self._objects[index].execute_async_v3(int(self._device.stream))
        _require(has_run and execution.enqueued == len(self._operators), "run every operator once")

    def _add_context(self, rows: int) -> int:
        objects: list[Any] = self._objects
        strategy = import_tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        objects.append(objects[1].create_execution_context(strategy))
        _require(objects[-1] is not None, "create a context")
        for name, length in (
            {tensors.ROWS: rows} | dict.fromkeys(self._kv_caches, self._capacity)
        ).items():
            _require(objects[-1].set_input_shape(name, (length,)), f"give {name} {length} entries")
        for name, address in self._addresses.items():
            _require(objects[-1].set_tensor_address(name, address), f"bind {name}")
        objects[-1].set_device_memory(*self._activations)
        return len(objects) - 1


def _require(holds: bool, action: str) -> None:
    if not holds:
        raise BackendError(
            f"TensorRT did not {action} ({take_error()}); {OTHER_BACKEND}, and report a bug."
        )
