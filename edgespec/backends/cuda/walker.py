"""What puts a model's operators on the device's stream. This is all that TensorRT replaces."""

from abc import ABC, abstractmethod

from edgespec.backends.cuda.device import Device, Launch
from edgespec.backends.cuda.launches import OperatorLaunches
from edgespec.backends.cuda.memory import ModelMemory, Needs
from edgespec.backends.cuda.operands import Operands, StepShape, weight_offsets
from edgespec.backends.plan import Plan
from edgespec.native import binding
from edgespec.native.binding import ABSENT


class Walker(ABC):
    name: str
    #: Whether `enqueue` must run once before it can be captured.
    needs_warm_up = False

    @abstractmethod
    def enqueue(self, shape: StepShape) -> None: ...


class PlanWalker(Walker):
    name = "cuda"

    def __init__(self, device: Device, plan: Plan, needs: Needs, memory: ModelMemory) -> None:
        self._device = device
        buffers = {number: device.allocate(size) for number, size in needs.buffer_bytes.items()}
        caches = iter(memory.caches)
        self._operators = [
            (
                op,
                Operands(
                    step=memory.step,
                    scratch=memory.scratch,
                    input=0 if op.kind == binding.EMBED else buffers[op.input],
                    residual=0 if op.residual == ABSENT else buffers[op.residual],
                    cache=next(caches) if op.kind == binding.TREE_ATTENTION else 0,
                    output=memory.logits if op.kind == binding.HEAD else buffers[op.output],
                    predictions=memory.predictions,
                    **{name: memory.weights + at for name, at in weight_offsets(op).items()},
                ),
                link,
            )
            for op, link in zip(plan.operators, memory.links, strict=True)
        ]

    def launches(self, shape: StepShape) -> list[list[Launch]]:
        """By operator."""
        return [OperatorLaunches(*operator, shape).launches for operator in self._operators]

    def enqueue(self, shape: StepShape) -> None:
        for launches in self.launches(shape):
            for launch in launches:
                self._device.launch(launch)
