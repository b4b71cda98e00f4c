"""One IPluginV3 per operator. Importing this module registers them.

`enqueue` runs only while a CUDA graph is prepared, so no Python runs inside a step.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgespec.backends.cuda.driver import Device
from edgespec.backends.cuda.launches import Operands, OperatorLaunches, StepShape
from edgespec.backends.tensorrt import tensors
from edgespec.backends.tensorrt.library import import_tensorrt
from edgespec.backends.tensorrt.tensors import Slot
from edgespec.errors import BackendError
from edgespec.native.binding import OperatorRecord

trt = import_tensorrt()

_FIELDS = ("record", "cache_bits")


@dataclass
class Execution:
    """One run of an engine."""

    device: Device
    enqueued: int = 0
    #: TensorRT prints what a plugin raises, and goes on.
    error: BaseException | None = None


_execution: Execution | None = None
_one_execution = threading.Lock()


@contextlib.contextmanager
def launching_on(device: Device) -> Iterator[Execution]:
    """Outside this, plugins launch nothing: a builder may run them on made-up inputs."""
    global _execution
    with _one_execution:
        _execution = execution = Execution(device)
        try:
            yield execution
        finally:
            _execution = None
    if execution.error:
        raise execution.error


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime):  # type: ignore[misc, name-defined]
    """It offers one format and no tactics, so there is nothing for the builder to choose."""

    def __init__(self, op: OperatorRecord, cache_bits: int) -> None:
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuildV2.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self._op, self._cache_bits = op, cache_bits
        self._inputs, self._outputs = tensors.input_slots(op), tensors.output_slots(op)
        self.plugin_name = tensors.PLUGIN_NAMES[op.kind]
        self.plugin_version = tensors.PLUGIN_VERSION
        self.plugin_namespace = tensors.NAMESPACE
        self.num_outputs = len(self._outputs)
        # The bindings keep only raw pointers to these three.
        self._arrays = (np.frombuffer(bytes(op), np.int32).copy(), np.array([cache_bits], np.int32))
        self._fields = _int32_fields(self._arrays)
        self._collection = trt.PluginFieldCollection(self._fields)

    def get_capability_interface(self, capability: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self._op, self._cache_bits)

    def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
        return [_data_type(slot) for slot in self._outputs.values()]

    def get_output_shapes(
        self, inputs: list[Any], shape_inputs: list[Any], builder: Any
    ) -> list[Any]:
        rows = inputs[0][0]
        return [
            trt.DimsExprs(
                [rows if size == tensors.ROWS else builder.constant(size) for size in slot.shape]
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
        self._check_shapes([tensor.desc for tensor in inputs])

    def get_aliased_input(self, output: int) -> int:
        return -1

    def get_fields_to_serialize(self) -> Any:
        return self._collection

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
                name: desc.dims[0] for name, desc in zip(self._inputs, input_descs, strict=True)
            }
            names = [*self._inputs, *self._outputs]
            at = Operands(**dict(zip(names, [*inputs, *outputs], strict=True)))
            gpu, capacity = execution.device.gpu, lengths.get("cache", 0)
            shape = StepShape(gpu, lengths["input"], capacity, self._cache_bits)
            for launch in OperatorLaunches(self._op, at, shape).launches:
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
        self._arrays = tuple(np.zeros(0, np.int32) for _ in _FIELDS)
        self._fields = _int32_fields(self._arrays)
        self._collection = trt.PluginFieldCollection(self._fields)
        self.field_names = self._collection

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        values = {field.name: np.array(field.data).astype(np.int32) for field in fields}
        op = OperatorRecord.from_buffer_copy(values["record"].tobytes())
        if tensors.PLUGIN_NAMES[op.kind] != self.name:
            raise ValueError(f"a {self.name} node has the record of another operator")
        return Plugin(op, int(values["cache_bits"].item()))


def _data_type(slot: Slot) -> Any:
    return trt.DataType.FLOAT if slot.is_float else trt.DataType.INT32


def _int32_fields(arrays: tuple[Any, ...]) -> list[Any]:
    pairs = zip(_FIELDS, arrays, strict=True)
    return [trt.PluginField(name, array, trt.PluginFieldType.INT32) for name, array in pairs]


def _register() -> dict[str, Creator]:
    creators = {name: Creator(name) for name in tensors.PLUGIN_NAMES.values()}
    for name, creator in creators.items():
        if not trt.get_plugin_registry().register_creator(creator, tensors.NAMESPACE):
            raise BackendError(
                f"TensorRT refuses the plugin {name}; import edgespec only once, and report a "
                "bug if that does not help."
            )
    return creators


#: The registry does not own them.
CREATORS = _register()
