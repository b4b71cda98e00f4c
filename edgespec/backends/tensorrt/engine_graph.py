"""The bundle's graph as TensorRT gets it: the same nodes, with packed weights as inputs."""

import itertools
from typing import Any

import onnx
from onnx import TensorProto, helper

from edgespec.backends.cuda.operands import weight_offsets
from edgespec.backends.plan import Plan
from edgespec.backends.tensorrt import tensors
from edgespec.backends.tensorrt.tensors import NAMESPACE, Slot
from edgespec.bundle.onnx_graph import make_model
from edgespec.native import binding


def engine_graph(plan: Plan) -> onnx.ModelProto:
    graph, declared = onnx.GraphProto(name="engine"), set()
    # A buffer holds many values in turn, and ONNX gives each its own name.
    held: dict[int, str] = {}
    layers = itertools.count()
    for index, op in enumerate(plan.operators):
        names = {"input": tensors.ROWS, "step": "step", "scratch": "scratch"}
        names |= {name: tensors.weight_name(at) for name, at in weight_offsets(op).items()}
        if op.kind == binding.TREE_ATTENTION:
            names["cache"] = tensors.cache_name(next(layers))
        if op.kind != binding.EMBED:
            names |= {"input": held[op.input], "residual": held.get(op.residual, "")}
        slots = tensors.input_slots(op)
        for operand, slot in slots.items():
            if names[operand] not in declared:
                declared.add(names[operand])
                graph.input.append(_value(names[operand], slot))

        if op.kind == binding.HEAD:
            outputs = ["logits", "predictions"]
            graph.output.extend(map(_value, outputs, tensors.output_slots(op).values()))
        else:
            outputs = [f"value_{index}"]
            held[op.output] = outputs[0]
            declared.add(outputs[0])
        fields: dict[str, Any] = tensors.to_fields(op, plan.cache_bits)
        node = helper.make_node(
            tensors.PLUGIN_NAMES[op.kind],
            [names[operand] for operand in slots],
            outputs,
            name=f"{tensors.PLUGIN_NAMES[op.kind]}_{index}",
            domain=NAMESPACE,
            plugin_version=tensors.PLUGIN_VERSION,
            plugin_namespace=NAMESPACE,
            **fields,
        )
        graph.node.append(node)
    return make_model(graph)


def _value(name: str, slot: Slot) -> onnx.ValueInfoProto:
    element_type = TensorProto.FLOAT if slot.is_float else TensorProto.INT32
    return helper.make_tensor_value_info(name, element_type, slot.shape)
