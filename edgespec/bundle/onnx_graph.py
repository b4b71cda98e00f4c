"""A graph as an ONNX file with external weights. docs/bundle-format.md lists the nodes.

The form is the one that TensorRT's parser accepts for plugins: no uint8 or bool tensors, no empty
input names, and `plugin_version` and `plugin_namespace` on every node.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgespec.bundle.graph import Graph, check_graph
from edgespec.bundle.manifest import WEIGHTS_FILE
from edgespec.bundle.ops import Embed, Head, Linear, Operator, SparseExperts, TreeAttention
from edgespec.bundle.tensors import Matrix, Tensor
from edgespec.tree import TOP_K

DOMAIN = "edgespec"
# The newest that TensorRT 10.3 reads; pinned so that the installed onnx does not change the file.
_IR_VERSION = 9
_OPSET = 20
_CACHE_TYPES = {16: TensorProto.FLOAT16, 32: TensorProto.FLOAT}


def write_graph(graph: Graph, path: Path) -> None:
    check_graph(graph)
    writer = _GraphWriter(graph.cache_bits)
    for op in graph.operators:
        writer.add(op)
    path.write_bytes(make_model(writer.proto).SerializeToString())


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


class _GraphWriter:
    def __init__(self, cache_bits: int) -> None:
        self.proto = onnx.GraphProto(name="decoder")
        self._cache_type = _CACHE_TYPES[cache_bits]
        self._caches = 0
        self._declared: set[str] = set()
        inputs = {"tokens": "rows", "parents": "rows", "past_length": 1, "logit_rows": "asked"}
        for name, length in inputs.items():
            self.proto.input.append(_value(name, TensorProto.INT32, length))

    def add(self, op: Operator) -> None:
        inputs: list[str | Tensor]
        names: tuple[str, ...]
        attributes: dict[str, Any]
        optional: dict[str, str | Tensor | None] = {}
        if isinstance(op, TreeAttention):
            past, present = self._new_cache(op)
            inputs = [op.input, "parents", "past_length", past, op.frequencies]
            outputs = [op.output, present]
            optional = {"query_norm": op.query_norm, "key_norm": op.key_norm}
            names = ("heads", "kv_heads", "head_dim", "scale", "epsilon")
            attributes = {name: getattr(op, name) for name in names}
        elif isinstance(op, SparseExperts):
            inputs = [op.input, *op.router.tensors, *op.up.tensors, *op.down.tensors]
            outputs = [op.output]
            names = ("norm", "gate_scales", "activation_norm", "residual")
            optional = {name: getattr(op, name) for name in names}
            attributes = {"experts": op.experts, "top_k": op.top_k, "epsilon": op.epsilon}
            attributes |= {"normalise_gates": int(op.normalise_gates)}
            for name in ("router", "up", "down"):
                attributes |= _matrix_attributes(getattr(op, name), f"{name}_")
        else:
            weight = op.weight
            attributes = _matrix_attributes(weight)
            if isinstance(op, Embed):
                inputs, outputs = ["tokens", *weight.tensors], [op.output]
            elif isinstance(op, Linear):
                inputs, outputs = [op.input, *weight.tensors], [op.output]
                optional = {"norm": op.norm, "bias": op.bias, "residual": op.residual}
                attributes |= {"epsilon": op.epsilon, "swiglu": int(op.swiglu)}
            else:
                inputs = [op.input, "logit_rows", *weight.tensors, op.norm]
                outputs = self._head_outputs(op)
                attributes |= {"epsilon": op.epsilon}
        inputs += [value for value in optional.values() if value is not None]
        attributes |= {f"has_{name}": int(value is not None) for name, value in optional.items()}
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
        if not isinstance(op, Head):
            shape = ("rows", op.output_width)
            self.proto.value_info.append(_value(op.output, TensorProto.FLOAT, *shape))

    def _new_cache(self, op: TreeAttention) -> tuple[str, str]:
        past, present = f"past_kv.{self._caches}", f"present_kv.{self._caches}"
        self._caches += 1
        shape = (2, op.kv_heads, "capacity", op.head_dim)
        self.proto.input.append(_value(past, self._cache_type, *shape))
        self.proto.output.append(_value(present, self._cache_type, *shape))
        return past, present

    def _head_outputs(self, op: Head) -> list[str]:
        values = [
            _value("logits", TensorProto.FLOAT, "asked", op.weight.outputs),
            _value("top_ids", TensorProto.INT32, "asked", TOP_K),
            _value("top_probabilities", TensorProto.FLOAT, "asked", TOP_K),
        ]
        self.proto.output.extend(values)
        return [value.name for value in values]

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


def _matrix_attributes(matrix: Matrix, prefix: str = "") -> dict[str, Any]:
    values = {"bits": matrix.bits, "group_size": matrix.group_size, "columns": matrix.inputs}
    return {prefix + name: value for name, value in values.items()}


def _value(name: str, element_type: int, *shape: Any) -> onnx.ValueInfoProto:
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
        op = self._operator()
        if self._node.domain != DOMAIN or self._inputs or self._attributes:
            raise ValueError(f"node {self._node.name} has parts that this release does not know")
        return op

    def _operator(self) -> Operator:
        take, output = self._attributes.pop, self._node.output[0]
        source = self._inputs.pop(0)
        if self._node.op_type == "Embed":
            return Embed(output, self._matrix())
        if self._node.op_type == "Linear":
            return Linear(
                source,
                output,
                self._matrix(),
                norm=self._optional_tensor("norm"),
                bias=self._optional_tensor("bias"),
                residual=self._inputs.pop(0) if take("has_residual") else None,
                epsilon=float(take("epsilon")),
                swiglu=bool(take("swiglu")),
            )
        if self._node.op_type == "TreeAttention":
            del self._inputs[:3]
            return TreeAttention(
                source,
                output,
                heads=int(take("heads")),
                kv_heads=int(take("kv_heads")),
                head_dim=int(take("head_dim")),
                scale=float(take("scale")),
                frequencies=self._tensor(),
                query_norm=self._optional_tensor("query_norm"),
                key_norm=self._optional_tensor("key_norm"),
                epsilon=float(take("epsilon")),
            )
        if self._node.op_type == "SparseExperts":
            return SparseExperts(
                source,
                output,
                experts=int(take("experts")),
                router=self._matrix("router_"),
                up=self._matrix("up_"),
                down=self._matrix("down_"),
                top_k=int(take("top_k")),
                normalise_gates=bool(take("normalise_gates")),
                norm=self._optional_tensor("norm"),
                gate_scales=self._optional_tensor("gate_scales"),
                activation_norm=self._optional_tensor("activation_norm"),
                residual=self._inputs.pop(0) if take("has_residual") else None,
                epsilon=float(take("epsilon")),
            )
        if self._node.op_type == "Head":
            del self._inputs[0]
            return Head(source, self._matrix(), self._tensor(), float(take("epsilon")))
        raise ValueError(f"operator {self._node.op_type} is unknown")

    def _tensor(self) -> Tensor:
        return self._tensors[self._inputs.pop(0)]

    def _optional_tensor(self, name: str) -> Tensor | None:
        return self._tensor() if self._attributes.pop(f"has_{name}") else None

    def _matrix(self, prefix: str = "") -> Matrix:
        names = ("bits", "group_size", "columns")
        bits, group_size, inputs = (int(self._attributes.pop(prefix + name)) for name in names)
        tensors = [self._tensor() for _ in range({4: 3, 8: 2}.get(bits, 1))]
        return Matrix(bits, group_size, inputs, *tensors)
