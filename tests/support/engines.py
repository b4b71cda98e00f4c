"""TensorRT for the tests: TensorRT-RTX builds engines, and an interpreter runs their plugins."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgespec.backends.cuda import driver
from edgespec.backends.tensorrt import build
from edgespec.backends.tensorrt.build import GRAPH_FILE, TensorRtBuilder, build_engine
from edgespec.backends.tensorrt.library import import_tensorrt

_BUILT = {}


def use_tensorrt_rtx(monkeypatch, folder):
    """Also in child processes."""
    libraries = importlib.util.find_spec("tensorrt_rtx_libs")
    if libraries is None:
        pytest.skip("needs the package tensorrt-rtx, which exists only for x86-64")
    monkeypatch.syspath_prepend(Path(__file__).with_name("as_tensorrt"))
    # Its parser opens this name, which its wheel lacks, and aborts without it.
    folder.mkdir(exist_ok=True)
    (folder / "libtensorrt_rtx.so").symlink_to(
        Path(libraries.origin).with_name("libtensorrt_rtx.so.1")
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    return import_tensorrt()


def interpret_engines(monkeypatch):
    """TensorRT loads no engine without a GPU, so an interpreter runs the engine's graph."""
    open_executor, trt = TensorRtBuilder._open_executor, import_tensorrt()

    def open_interpreted(self, device, plan, sizes, memory, files):
        graph = onnx.load_model_from_string(files.read(GRAPH_FILE)).graph
        monkeypatch.setattr(trt, "Runtime", runtime_of(graph))
        return open_executor(self, device, plan, sizes, memory, files)

    monkeypatch.setattr(TensorRtBuilder, "_open_executor", open_interpreted)
    monkeypatch.setattr(build, "build_engine", _build_once)


def runtime_of(graph):
    return lambda logger: _Runtime(graph)


def _build_once(graph, engine):
    """The builder takes seconds. Tests make it fail by replacing its Python."""
    key = graph.read_bytes(), sys.executable
    if key not in _BUILT:
        build_engine(graph, engine)
        _BUILT[key] = engine.read_bytes()
    engine.write_bytes(_BUILT[key])


def replace_builder(monkeypatch, folder, script):
    """With a shell script. Returns a function that counts its runs."""
    python, runs = folder / "python", folder / "runs"
    python.write_text(f"#!/bin/sh\nulimit -c 0\necho >> '{runs}'\n{script}\n")
    python.chmod(0o755)
    runs.touch()
    monkeypatch.setattr(sys, "executable", str(python))
    return lambda: len(runs.read_text())


def failing_factory(reason):
    """As the bindings' Builder and Runtime fail."""

    def create(logger):
        logger.log(import_tensorrt().ILogger.Severity.ERROR, reason)
        raise TypeError("pybind11::init(): factory function returned nullptr")

    return create


def is_stored(fields, engine):
    """Whether each name is followed by its bytes, in order."""
    first, *parts = (part for name, data in fields.items() for part in (name.encode(), data))
    # Every way to match so far. A regular expression would try those of each zero word anew.
    ends = {match.end() for match in re.finditer(re.escape(first), engine)}
    for part in parts:
        starts = {start for end in ends for start in range(end, end + 41)}
        ends = {start + len(part) for start in starts if engine.startswith(part, start)}
    return bool(ends)


class _Runtime:
    def __init__(self, graph):
        self._graph = graph

    def deserialize_cuda_engine(self, serialised):
        return _Engine(self._graph, serialised)


class _Engine:
    """Takes each plugin through its life: created, cloned, serialised and restored."""

    def __init__(self, graph, serialised):
        from edgespec.backends.tensorrt.plugins import CREATORS

        trt, self.graph, self.plugins = import_tensorrt(), graph, []

        def create(node, arrays, phase):
            fields = [trt.PluginField(n, a, trt.PluginFieldType.INT32) for n, a in arrays.items()]
            collection = trt.PluginFieldCollection(fields)
            return CREATORS[node.op_type].create_plugin(node.name, collection, phase)

        for node in graph.node:
            numbers = {a.name: np.int32([a.i]) for a in node.attribute if not a.s}
            built = create(node, numbers, trt.TensorRTPhase.BUILD).clone()
            stored = {field.name: field.data.tobytes() for field in built.get_fields_to_serialize()}
            assert is_stored(stored, serialised), "the real engine holds another plugin"
            arrays = {name: np.frombuffer(data, np.int32).copy() for name, data in stored.items()}
            self.plugins.append(create(node, arrays, trt.TensorRTPhase.RUNTIME))
        # No two values share memory, and each has room for 512 rows.
        self.widths = {
            n.output[0]: _output_width(p) for n, p in zip(graph.node, self.plugins, strict=True)
        }
        del self.widths[graph.output[0].name]
        self.device_memory_size_v2 = sum(2048 * width for width in self.widths.values())

    def create_execution_context(self, strategy):
        assert strategy == import_tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        return _Context(self)


def _output_width(plugin):
    return plugin._outputs["output"].shape[1]


class _Context:
    def __init__(self, engine):
        self._engine, self._addresses = engine, {}
        self._plugins = [plugin.attach_to_context(None) for plugin in engine.plugins]
        self._shapes = {
            value.name: [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim]
            for value in [*engine.graph.input, *engine.graph.output]
        }
        self._has_run = False

    def set_input_shape(self, name, shape):
        is_dynamic = self._shapes.get(name) == [-1]
        self._shapes[name] = list(shape)
        return is_dynamic

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in self._shapes and address % 256 == 0

    def set_device_memory(self, address, size):
        assert size >= self._engine.device_memory_size_v2
        for name, width in self._engine.widths.items():
            self._addresses[name], address = address, address + 2048 * width

    def execute_async_v3(self, stream):
        trt, (rows,) = import_tensorrt(), self._shapes["rows"]
        self._shapes |= {name: [rows, width] for name, width in self._engine.widths.items()}
        self._shapes[self._engine.graph.output[-1].name][0] = rows
        if not self._has_run:
            # As TensorRT may on its first run. A capture would not survive it.
            driver.call("cuMemFree", driver.call("cuMemAlloc", 1))

        def describe(name):
            desc = trt.PluginTensorDesc()
            desc.dims = trt.Dims(self._shapes[name])
            return desc

        for node, plugin in zip(self._engine.graph.node, self._plugins, strict=True):
            descs = [[describe(name) for name in names] for names in (node.input, node.output)]
            if not self._has_run:
                plugin.on_shape_change(*descs)
            places = (
                [self._addresses[name] for name in names] for names in (node.input, node.output)
            )
            plugin.enqueue(*descs, *places, 0, stream)
        self._has_run = True
        return True
