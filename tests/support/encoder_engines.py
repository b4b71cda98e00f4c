"""An encoder's engine is built by TensorRT-RTX. Loading it needs a GPU, so ONNX's own reference
runs the graph that it was built from, on the emulator's memory and in the graph's own types."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from edgespec.backends.cuda import driver
from edgespec.backends.encoders.layout import MODEL_FILE
from edgespec.backends.encoders.tensorrt import TensorRtTarget
from edgespec.backends.tensorrt import build
from edgespec.backends.tensorrt.build import build_engine
from edgespec.backends.tensorrt.library import import_tensorrt

_SCRATCH_BYTES = 1000
#: By an engine's bytes, its graph and its profile's rows.
_SOURCES = {}
_ENGINES = {}


def interpret_encoders(monkeypatch):
    trt, open_on, build_other = import_tensorrt(), TensorRtTarget.open_on, build.build_engine

    def build_once(graph, engine, *rows):
        if graph.name != MODEL_FILE:
            return build_other(graph, engine)
        model = onnx.load(graph)
        key = model.SerializeToString(), rows
        if key not in _ENGINES:
            build_engine(graph, engine, *rows)
            _ENGINES[key] = engine.read_bytes()
            _SOURCES[_ENGINES[key]] = model, rows
        return engine.write_bytes(_ENGINES[key])

    def open_interpreted(*arguments):
        monkeypatch.setattr(trt, "Runtime", lambda _: Runtime())
        return open_on(*arguments)

    monkeypatch.setattr(build, "build_engine", build_once)
    monkeypatch.setattr(TensorRtTarget, "open_on", open_interpreted)


class Runtime:
    def deserialize_cuda_engine(self, serialised):
        return Engine(*_SOURCES[serialised])


class Engine:
    device_memory_size_v2 = _SCRATCH_BYTES

    def __init__(self, model, rows):
        self._model, self._rows = model, rows

    def create_execution_context(self, strategy):
        assert strategy == import_tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        return Context(self._model, self._rows)


class Context:
    def __init__(self, model, rows):
        self._evaluator, (self._least, _, self._most) = ReferenceEvaluator(model), rows
        self._widths = {
            x.name: x.type.tensor_type.shape.dim[2].dim_value for x in model.graph.input
        }
        self._addresses, self._shapes, self._has_scratch = {}, {}, False

    def set_device_memory(self, address, size):
        self._has_scratch = size >= _SCRATCH_BYTES and address % 256 == 0

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in [*self._widths, *self._evaluator.output_names] and address % 256 == 0

    def set_input_shape(self, name, shape):
        self._shapes[name] = sequences, rows, width = shape
        return (sequences, width) == (1, self._widths[name]) and self._least <= rows <= self._most

    def execute_async_v3(self, stream):
        inputs = {name: np.empty(self._shapes[name], np.float32) for name in self._widths}
        for name, x in inputs.items():
            driver.call("cuMemcpyDtoHAsync", x.ctypes.data, self._addresses[name], x.nbytes, stream)
        _wait(stream)
        outputs = [*map(np.ascontiguousarray, self._evaluator.run(None, inputs))]
        for name, y in zip(self._evaluator.output_names, outputs, strict=True):
            driver.call("cuMemcpyHtoDAsync", self._addresses[name], y.ctypes.data, y.nbytes, stream)
        _wait(stream)
        return self._has_scratch


def _wait(stream):
    event = driver.call("cuEventCreate", 0)
    driver.call("cuEventRecord", event, stream)
    driver.call("cuEventSynchronize", event)
    driver.call("cuEventDestroy", event)
