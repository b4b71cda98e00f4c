"""What puts a model's operators on the device's stream. This is all that TensorRT replaces."""

from abc import ABC, abstractmethod

from edgespec.backends.cuda.device import Device, Launch
from edgespec.backends.cuda.memory import MemoryPlan, ModelMemory
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.cuda.operators import OperatorLaunches
from edgespec.backends.plan import Plan
from edgespec.backends.record import Record
from edgespec.bundle.ops.fields import Role, has_output


class Executor(ABC):
    name: str
    #: Whether `enqueue` must run once before it can be captured.
    needs_warm_up = False

    @abstractmethod
    def enqueue(self, shape: StepShape) -> None: ...


class PlanExecutor(Executor):
    name = "cuda"

    def __init__(self, device: Device, plan: Plan, sizes: MemoryPlan, memory: ModelMemory) -> None:
        self._device = device
        buffers = {number: device.allocate(size) for number, size in sizes.buffer_bytes.items()}
        names = "step", "scratch", "predictions", "states"
        shared = {name: getattr(memory, name) for name in names}

        def addresses(op: Record, cache: int) -> dict[str, int]:
            values = {name: buffers[value.buffer] for name, value in op.given(Role.VALUE).items()}
            weights = {name: memory.address_of(each.offset) for name, each in op.weights.items()}
            output = buffers[op.output.buffer] if has_output(op.kind) else memory.logits
            return shared | values | weights | {"output": output, "cache": cache}

        parts = zip(plan.operators, memory.cache_addresses, memory.links, strict=True)
        self._operators = [(op, addresses(op, cache), link) for op, cache, link in parts]

    def launches(self, shape: StepShape) -> list[list[Launch]]:
        """By operator."""
        return [OperatorLaunches(*operator, shape).launches for operator in self._operators]

    def enqueue(self, shape: StepShape) -> None:
        for launches in self.launches(shape):
            for launch in launches:
                self._device.launch(launch)
