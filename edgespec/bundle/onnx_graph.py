"""A graph as an ONNX file with external weights. docs/bundle-format.md lists the nodes.

The form is the one that TensorRT's parser accepts for plugins: no uint8 or bool tensors, no empty
input names, and `plugin_version` and `plugin_namespace` on every node.
"""

import collections
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgespec.bundle.graph import Graph, check_graph
from edgespec.bundle.manifest import WEIGHTS_FILE
from edgespec.bundle.ops import (
    OPERATORS,
    Embed,
    Head,
    Linear,
    Operator,
    SparseExperts,
    TreeAttention,
)
from edgespec.bundle.ops.base import TensorType
from edgespec.bundle.ops.fields import Field, Role, fields_of, has_output
from edgespec.bundle.tensors import Matrix, Tensor

DOMAIN = "edgespec"
# The newest that TensorRT 10.3 reads; pinned so that the installed onnx does not change the file.
_IR_VERSION = 9
_OPSET = 20
_STEP_INPUTS: dict[str, int | str] = {
    "tokens": "rows",
    "parents": "rows",
    "past_length": 1,
    "logit_rows": "asked",
}
_FIRST_OPERATORS = (Embed, Linear, TreeAttention, SparseExperts, Head)
_MATRIX_ATTRIBUTES = ("bits", "group_size", "columns")


def write_graph(graph: Graph, path: Path) -> None:
    check_graph(graph)
    writer = _GraphWriter(graph.cache_bits)
    for op in graph.operators:
        writer.add(op)
    path.write_bytes(make_model(writer.proto).SerializeToString())


def format_version_of(graph: Graph) -> int:
    """The first version of the bundle's format that can hold it."""
    is_plain = all(type(op) in _FIRST_OPERATORS and not op.options for op in graph.operators)
    return 1 if is_plain else 3


def make_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(
        graph,
        producer_name="edgespec",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(DOMAIN, 1)],
    )


def read_graph(path: Path) -> Graph:
    """Raises ValueError for anything that `write_graph` would not have written."""
    try:
        proto = onnx.load_model_from_string(path.read_bytes()).graph
        tensors = {tensor.name: _read_tensor(tensor) for tensor in proto.initializer}
        caches = [i.type.tensor_type.elem_type for i in proto.input if i.name.startswith("past_kv")]
        graph = Graph(
            tuple(_NodeReader(node, tensors).read() for node in proto.node),
            cache_bits=16 if TensorProto.FLOAT16 in caches else 32,
        )
        check_graph(graph)
    except (OSError, ValueError):
        raise
    except Exception as error:  # protobuf's own, or a missing input or attribute
        raise ValueError(f"it is malformed: {error!r}") from error
    weight_bytes = (path.parent / WEIGHTS_FILE).stat().st_size
    if any(t.offset < 0 or t.offset + t.nbytes > weight_bytes for t in tensors.values()):
        raise ValueError("a tensor lies outside the weights")
    return graph


def _node_order(kind: type[Operator]) -> tuple[list[Field], list[Field]]:
    """The fields before the step's inputs and the cache, and those after them."""

    def rank(field: Field) -> int:
        ranked = kind.always_written
        if field.is_required:
            return -1
        return ranked.index(field.name) if field.name in ranked else len(ranked)

    first = [f for f in fields_of(kind) if f.role is Role.VALUE and f.is_required]
    return first, sorted((f for f in fields_of(kind) if f not in first), key=rank)


def _matrix_attributes(field: Field) -> list[str]:
    prefix = "" if field.name == "weight" else f"{field.name}_"
    return [prefix + name for name in _MATRIX_ATTRIBUTES]


class _GraphWriter:
    def __init__(self, cache_bits: int) -> None:
        self.proto = onnx.GraphProto(name="decoder")
        self._cache_bits = cache_bits
        self._caches: collections.Counter[str] = collections.Counter()
        self._declared: set[str] = set()
        self.proto.input.extend(_value(k, ("int32", (n,))) for k, n in _STEP_INPUTS.items())

    def add(self, op: Operator) -> None:
        first, others = _node_order(type(op))
        inputs = [*(getattr(op, field.name) for field in first), *op.step_inputs]
        outputs: list[str] = []
        attributes: dict[str, Any] = {}
        if has_output(type(op)):
            outputs.append(op.output)
            self.proto.value_info.append(_value(op.output, ("float32", ("rows", op.output_width))))
        if op.cache_name:
            past, present = self._new_cache(op)
            inputs.append(past)
            outputs.append(present)
        outputs += op.graph_outputs
        self.proto.output.extend(map(_value, op.graph_outputs, op.graph_outputs.values()))
        for field in others:
            if field.is_required or field.name in (*op.always_written, *op.options):
                more_inputs, more_attributes = _node_parts(field, getattr(op, field.name))
                inputs += more_inputs
                attributes |= more_attributes
        node = helper.make_node(
            type(op).__name__,
            [self._name_of(value) for value in inputs],
            outputs,
            name=outputs[0],
            domain=DOMAIN,
            plugin_version="1",
            plugin_namespace=DOMAIN,
            **attributes,
        )
        self.proto.node.append(node)

    def _new_cache(self, op: Operator) -> tuple[str, str]:
        name = f"{op.cache_name}.{self._caches[op.cache_name]}"
        self._caches[op.cache_name] += 1
        past, present = f"past_{name}", f"present_{name}"
        self.proto.input.append(_value(past, op.cache_type(self._cache_bits)))
        self.proto.output.append(_value(present, op.cache_type(self._cache_bits)))
        return past, present

    def _name_of(self, value: str | Tensor) -> str:
        if isinstance(value, str):
            return value
        if value.name not in self._declared:
            self._declared.add(value.name)
            tensor = self.proto.initializer.add(
                name=value.name,
                data_type=helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)),
                dims=value.shape,
                data_location=TensorProto.EXTERNAL,
            )
            place = {"location": WEIGHTS_FILE, "offset": value.offset, "length": value.nbytes}
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
        return value.name


def _node_parts(field: Field, value: Any) -> tuple[list[str | Tensor], dict[str, Any]]:
    """A field's inputs and attributes."""
    if field.is_number:
        return [], {field.name: field.role.value(value)}
    attributes = {} if field.is_required else {f"has_{field.name}": int(value is not None)}
    if not isinstance(value, Matrix):
        return [] if value is None else [value], attributes
    sizes = value.bits, value.group_size, value.inputs
    return [*value.tensors], attributes | dict(zip(_matrix_attributes(field), sizes, strict=True))


def _value(name: str, tensor_type: TensorType) -> onnx.ValueInfoProto:
    dtype, shape = tensor_type
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


def _read_tensor(tensor: TensorProto) -> Tensor:
    place = {entry.key: entry.value for entry in tensor.external_data}
    if place["location"] != WEIGHTS_FILE or min(tensor.dims) < 1:
        raise ValueError(f"tensor {tensor.name} is not in {WEIGHTS_FILE}")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).name
    return Tensor(tensor.name, dtype, tuple(tensor.dims), int(place["offset"]))


class _NodeReader:
    """Takes a node's inputs in order and its attributes by name. None may be left over."""

    def __init__(self, node: onnx.NodeProto, tensors: dict[str, Tensor]) -> None:
        self._node = node
        self._tensors = tensors
        self._inputs = list(node.input)
        self._attributes = {
            attribute.name: helper.get_attribute_value(attribute)
            for attribute in node.attribute
            if not attribute.name.startswith("plugin_")
        }

    def read(self) -> Operator:
        node = self._node
        if node.op_type not in OPERATORS:
            raise ValueError(f"operator {node.op_type} is unknown")
        kind = OPERATORS[node.op_type]
        first, others = _node_order(kind)
        values = {"output": node.output[0]} if has_output(kind) else {}
        values |= {field.name: self._field(field) for field in first}
        del self._inputs[: len(kind.step_inputs) + bool(kind.cache_name)]
        for field in others:
            is_there = {field.name, f"has_{field.name}"} & self._attributes.keys()
            if is_there or field.is_required or field.name in kind.always_written:
                values[field.name] = self._field(field)
        if node.domain != DOMAIN or self._inputs or self._attributes:
            raise ValueError(f"node {node.name} has parts that this release does not know")
        return kind(**values)

    def _field(self, field: Field) -> Any:
        take = self._attributes.pop
        if field.is_number:
            return field.type(take(field.name))
        if not (field.is_required or take(f"has_{field.name}")):
            return None
        if field.role is Role.MATRIX:
            bits, group_size, inputs = (int(take(name)) for name in _matrix_attributes(field))
            tensors = [self._tensor() for _ in range({4: 3, 8: 2}.get(bits, 1))]
            return Matrix(bits, group_size, inputs, *tensors)
        return self._tensor() if field.role is Role.VECTOR else self._inputs.pop(0)

    def _tensor(self) -> Tensor:
        return self._tensors[self._inputs.pop(0)]
