"""One IPluginV3 per operator. Importing this module registers them.

`enqueue` runs only while a CUDA graph is prepared, so no Python runs inside a step.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.handover import Link
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.cuda.operators import GPU_OPERATORS, OperatorLaunches
from edgespec.backends.record import Record
from edgespec.backends.tensorrt import tensors
from edgespec.backends.tensorrt.library import OTHER_BACKEND, import_tensorrt
from edgespec.backends.tensorrt.tensors import Slot
from edgespec.errors import BackendError

trt = import_tensorrt()


@dataclass
class Execution:
    """One run of an engine."""

    device: Device
    #: The addresses that were bound to the engine.
    bound: Set[int]
    #: In the order in which they must run, since each may leave records for the next.
    operators: Sequence[tuple[Record, Link]]
    shape: StepShape
    enqueued: int = 0
    #: TensorRT prints what a plugin raises, and goes on.
    error: BaseException | None = None


_execution: Execution | None = None
_one_execution = threading.Lock()


@contextlib.contextmanager
def launching_on(execution: Execution) -> Iterator[None]:
    """Outside this, plugins launch nothing: a builder may run them on made-up inputs."""
    global _execution
    with _one_execution:
        _execution = execution
        try:
            yield
        finally:
            _execution = None
    if execution.error:
        raise execution.error


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime):  # type: ignore[misc, name-defined]
    """It offers one format and no tactics, so there is nothing for the builder to choose."""

    def __init__(self, op: Record, cache_bits: int, after_width: int) -> None:
        # The bindings free a plugin once too often when it goes, so none ever does.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuildV2.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self._op, self._cache_bits, self._after_width = op, cache_bits, after_width
        self._inputs, self._outputs = tensors.input_slots(op, after_width), tensors.output_slots(op)
        self.plugin_name = op.kind.__name__
        self.plugin_version = tensors.PLUGIN_VERSION
        self.plugin_namespace = tensors.NAMESPACE
        self.num_outputs = len(self._outputs)
        self._fields = _Fields(tensors.to_fields(op, cache_bits, after_width))

    def get_capability_interface(self, capability: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self._op, self._cache_bits, self._after_width)

    def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
        return [_data_type(slot) for slot in self._outputs.values()]

    def get_output_shapes(
        self, inputs: list[Any], shape_inputs: list[Any], expressions: Any
    ) -> list[Any]:
        rows = inputs[0][0]
        return [
            trt.DimsExprs(
                [
                    rows if size == tensors.ROWS else expressions.constant(size)
                    for size in slot.shape
                ]
            )
            for slot in self._outputs.values()
        ]

    def supports_format_combination(self, position: int, in_out: list[Any], inputs: int) -> bool:
        slots, desc = [*self._inputs.values(), *self._outputs.values()], in_out[position].desc
        return bool(
            inputs == len(self._inputs)
            and desc.format == trt.TensorFormat.LINEAR
            and desc.type == _data_type(slots[position])
        )

    def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
        self._check_shapes([with_bounds.desc for with_bounds in inputs])

    def get_aliased_input(self, output: int) -> int:
        return -1

    def get_fields_to_serialize(self) -> Any:
        return self._fields.collection

    def attach_to_context(self, context: Any) -> "Plugin":
        return self.clone()

    def set_tactic(self, tactic: int) -> None:
        """The bindings require this."""

    def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
        self._check_shapes(inputs)

    def enqueue(
        self,
        input_descs: list[Any],
        output_descs: list[Any],
        inputs: list[int],
        outputs: list[int],
        workspace: int,
        stream: int,
    ) -> None:
        execution = _execution
        if execution is None:
            return
        try:
            lengths = {
                slot.shape[0]: desc.dims[0]
                for slot, desc in zip(self._inputs.values(), input_descs, strict=True)
            }
            names = [*self._inputs, *self._outputs]
            addresses = dict(zip(names, [*inputs, *outputs], strict=True))
            for name, slot in self._inputs.items():
                # TensorRT may place the values between operators where it likes.
                if tensors.ROWS not in slot.shape and addresses[name] not in execution.bound:
                    raise BackendError(
                        f"TensorRT gave {self.plugin_name} a copy of its {name}; {OTHER_BACKEND}, "
                        "and report a bug."
                    )
            shape, (expected, link) = execution.shape, execution.operators[execution.enqueued]
            sizes = input_descs[0].dims[0], lengths.get(tensors.CAPACITY, shape.capacity)
            if bytes(expected) != bytes(self._op) or sizes != (shape.rows, shape.capacity):
                raise BackendError(
                    f"TensorRT ran {self.plugin_name} out of turn, or with another shape; "
                    f"{OTHER_BACKEND}, and report a bug."
                )
            for launch in OperatorLaunches(self._op, addresses, link, shape).launches:
                execution.device.launch(launch, stream)
            execution.enqueued += 1
        except BaseException as error:
            execution.error = execution.error or error

    def _check_shapes(self, descs: list[Any]) -> None:
        for (name, slot), desc in zip(self._inputs.items(), descs, strict=True):
            dims = tuple(desc.dims)
            fixed = [(a, b) for a, b in zip(dims, slot.shape, strict=False) if isinstance(b, int)]
            if len(dims) != len(slot.shape) or any(a != b for a, b in fixed):
                raise ValueError(f"{self.plugin_name}'s {name} is {dims}, not {slot.shape}")


class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc, name-defined]
    def __init__(self, name: str) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name = name
        self.plugin_version = tensors.PLUGIN_VERSION
        self.plugin_namespace = tensors.NAMESPACE
        self._fields = _Fields(dict.fromkeys(tensors.FIELD_NAMES, 0))
        self.field_names = self._fields.collection

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        op, *numbers = tensors.from_fields({field.name: int(field.data[0]) for field in fields})
        if op.kind.__name__ != self.name:
            raise ValueError(f"a {self.name} node has the record of another operator")
        return Plugin(op, *numbers)


def _data_type(slot: Slot) -> Any:
    return trt.DataType.FLOAT if slot.is_float else trt.DataType.INT32


class _Fields:
    """Keeps alive what the bindings hold only raw pointers to."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._arrays = {name: np.array([value], np.int32) for name, value in values.items()}
        int32 = trt.PluginFieldType.INT32
        self._fields = [trt.PluginField(name, array, int32) for name, array in self._arrays.items()]
        self.collection = trt.PluginFieldCollection(self._fields)


def _register() -> dict[str, Creator]:
    creators = {kind.__name__: Creator(kind.__name__) for kind in GPU_OPERATORS}
    for name, creator in creators.items():
        if not trt.get_plugin_registry().register_creator(creator, tensors.NAMESPACE):
            raise BackendError(
                f"TensorRT refuses the plugin {name}; import edgespec only once, and report a "
                "bug if that does not help."
            )
    return creators


#: The registry does not own them.
CREATORS = _register()
