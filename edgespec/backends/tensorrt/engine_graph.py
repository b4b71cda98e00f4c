"""The bundle's graph as TensorRT gets it: the same nodes, with packed weights as inputs."""

from typing import Any

import onnx
from onnx import TensorProto, helper

from edgespec.backends.cuda.kv_cache import cache_numbers
from edgespec.backends.plan import Plan
from edgespec.backends.tensorrt import tensors
from edgespec.backends.tensorrt.tensors import NAMESPACE, Slot
from edgespec.bundle.onnx_graph import make_model
from edgespec.bundle.ops import Head
from edgespec.bundle.ops.fields import Role


def engine_graph(plan: Plan) -> onnx.ModelProto:
    graph, declared = onnx.GraphProto(name="engine"), set()
    # A buffer holds many values in turn, and ONNX gives each its own name.
    held: dict[int, str] = {}
    for index, (op, cache) in enumerate(zip(plan.operators, cache_numbers(plan), strict=True)):
        names = {name: name for name in (tensors.ROWS, "step", "scratch", "states")}
        names |= {name: held[value.buffer] for name, value in op.given(Role.VALUE).items()}
        names |= {name: tensors.weight_name(each.offset) for name, each in op.weights.items()}
        if cache is not None:
            names["cache"] = tensors.cache_name(cache)
        after_width = 0
        if index and (previous := f"value_{index - 1}") not in names.values():
            names["after"], after_width = previous, tensors.output_width(plan.operators[index - 1])
        slots = tensors.input_slots(op, after_width)
        for operand, slot in slots.items():
            if names[operand] not in declared:
                declared.add(names[operand])
                graph.input.append(_value(names[operand], slot))

        if index < len(plan.operators) - 1:
            outputs = [f"value_{index}"]
            held[op.output.buffer] = outputs[0]
            declared.add(outputs[0])
        else:
            outputs = ["logits", "predictions"] if op.kind is Head else [tensors.LAST]
            graph.output.extend(map(_value, outputs, tensors.output_slots(op).values()))
        fields: dict[str, Any] = tensors.to_fields(op, plan.cache_bits, after_width)
        node = helper.make_node(
            op.kind.__name__,
            [names[operand] for operand in slots],
            outputs,
            name=f"{op.kind.__name__}_{index}",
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
