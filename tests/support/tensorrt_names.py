"""As a program: what our TensorRT code uses that `tensorrt_bindings` lacks, as JSON."""

import ast
import functools
import gc
import importlib
import json
import sys
from pathlib import Path

import edgespec.backends.tensorrt
from edgespec.backends.record import Record
from edgespec.backends.tensorrt import tensors
from edgespec.bundle.ops import TreeAttention
from edgespec.native.binding import ValueRecord, VectorRecord

# The class of each expression that holds one of TensorRT's objects.
CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "desc": "PluginTensorDesc",
    "expressions": "IExprBuilder",
    "field": "PluginField",
    "in_out[position]": "DynamicPluginTensorDesc",
    "network": "INetworkDefinition",
    "objects[0]": "Runtime",
    "objects[1]": "ICudaEngine",
    "objects[-1]": "IExecutionContext",
    "parser": "OnnxParser",
    "parser.get_error(0)": "ParserError",
    "profile": "IOptimizationProfile",
    "self._objects[index]": "IExecutionContext",
    "tensor": "ITensor",
    "trt.get_plugin_registry()": "IPluginRegistry",
    "with_bounds": "DynamicPluginTensorDesc",
}


def _nodes():
    folder = Path(edgespec.backends.tensorrt.__file__).parent
    for name in ("builder_process", "library", "plugins", "executor"):
        yield from ast.walk(ast.parse((folder / f"{name}.py").read_text()))
    yield from ast.walk(ast.parse((folder.parent / "encoders/tensorrt.py").read_text()))


def names_used():
    """Dotted, from the module down."""
    names = set()
    for node in (node for node in _nodes() if isinstance(node, ast.Attribute)):
        owner = ast.unparse(node.value)
        if owner in CLASSES:
            names.add(f"{CLASSES[owner]}.{node.attr}")
        elif all(map(str.isidentifier, owner.split("."))) and owner.split(".")[0] == "trt":
            names.add(ast.unparse(node).removeprefix("trt."))
    return names


def methods_overridden():
    return {
        method.name
        for node in _nodes()
        if isinstance(node, ast.ClassDef) and any("trt." in ast.unparse(b) for b in node.bases)
        for method in node.body
        if isinstance(method, ast.FunctionDef) and not method.name.startswith("_")
    }


def _exists(trt, name):
    try:
        functools.reduce(getattr, name.split("."), trt)
    except AttributeError:
        return False
    return True


def _a_record_survives_serialising(trt):
    from edgespec.backends.tensorrt.plugins import CREATORS, Plugin

    places = {"input": ValueRecord(0, 512), "frequencies": VectorRecord(2**33, 128)}
    op = Record.of(TreeAttention("x", "y", 4, 2, 64, 0.1, frequencies=None), 1, places)
    fields = Plugin(op, 16, 45).clone().get_fields_to_serialize()
    gc.collect()
    restored = CREATORS["TreeAttention"].create_plugin("a", fields, trt.TensorRTPhase.RUNTIME)
    stored = {field.name: int(field.data[0]) for field in restored.get_fields_to_serialize()}
    return stored == tensors.to_fields(op, 16, 45)


if __name__ == "__main__":
    trt = sys.modules["tensorrt"] = importlib.import_module("tensorrt_bindings")
    # The bindings look up an overridden method by a string, and need not define it themselves.
    binary = next(Path(trt.__file__).parent.glob("tensorrt*.so")).read_bytes()
    missing = [name for name in names_used() | set(sys.argv[1:]) if not _exists(trt, name)]
    missing += [name for name in methods_overridden() if name.encode() + b"\0" not in binary]
    report = {"version": trt.__version__, "missing": sorted(missing)}
    json.dump(report | {"survives": _a_record_survives_serialising(trt)}, sys.stdout)
