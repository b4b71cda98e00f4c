"""Writing an ONNX model node by node."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from edgespec.backends.onnxruntime.layout import DATA_FILE
from edgespec.bundle.tensors import Tensor

# The CUDA provider gets its kernels for new opsets late, and leaves such nodes to the CPU.
_OPSET = 17
_IR_VERSION = 8

Shape = Sequence[int | str]


class ModelWriter:
    """Values are known by their names. Nodes run in the order in which they were added."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="decoder")
        # The graph itself, or the body of a loop.
        self._nodes = self._graph.node
        self._numbers = itertools.count()
        self._declared: set[str] = set()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        if name not in self._declared:
            self._declared.add(name)
            self._graph.input.append(helper.make_tensor_value_info(name, _type(dtype), shape))
        return name

    def output(self, name: str, dtype: DTypeLike, shape: Shape) -> None:
        self._graph.output.append(helper.make_tensor_value_info(name, _type(dtype), shape))

    def external(self, tensor: Tensor) -> str:
        initializer = self._graph.initializer.add(
            name=tensor.name,
            data_type=_type(tensor.dtype),
            dims=tensor.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        place = {"location": DATA_FILE, "offset": tensor.offset, "length": tensor.nbytes}
        for key, entry in place.items():
            initializer.external_data.add(key=key, value=str(entry))
        return tensor.name

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        array = np.asarray(value, dtype)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = f"constant.{len(self._constants)}"
            self._graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def node(self, kind: str, *inputs: str | float, named: str = "", **attributes: Any) -> str:
        """A number stands for a float32 constant."""
        output = named or f"{kind}.{next(self._numbers)}"
        self.node_with_outputs(kind, inputs, [output], **attributes)
        return output

    def node_with_outputs(
        self, kind: str, inputs: Sequence[str | float], outputs: Sequence[str], **attributes: Any
    ) -> None:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self._nodes.append(helper.make_node(kind, names, outputs, outputs[0], **attributes))

    def loop(
        self, turns: str, start: str, advance: Callable[[str, str], str], rank: int = 2
    ) -> str:
        """Carries a float32 value through `advance(turn, value)`, which adds the body's nodes."""
        name = f"Loop.{next(self._numbers)}"
        turn, goes_on, value = (f"{name}.{part}" for part in ("turn", "goes_on", "value"))
        body, outer = onnx.GraphProto(name=name), self._nodes
        self._nodes = body.node
        results = self.node("Identity", goes_on), advance(turn, value)
        self._nodes = outer
        kinds: list[tuple[DTypeLike, list[int | None]]]
        kinds = [(np.int64, []), (np.bool_, []), (np.float32, [None] * rank)]
        for values, names in ((body.input, (turn, goes_on, value)), (body.output, results)):
            for part, (dtype, shape) in zip(names, kinds[-len(names) :], strict=True):
                values.append(helper.make_tensor_value_info(part, _type(dtype), shape))
        return self.node("Loop", turns, self.constant(True, np.bool_), start, body=body)

    def cast(self, x: str, dtype: DTypeLike = np.float32) -> str:
        return self.node("Cast", x, to=_type(dtype))

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.integers(*shape))

    def split(self, x: str, axis: int, *lengths: int) -> list[str]:
        parts = [f"Split.{next(self._numbers)}" for _ in lengths]
        self.node_with_outputs("Split", [x, self.integers(*lengths)], parts, axis=axis)
        return parts

    def save(self, path: Path) -> None:
        model = helper.make_model(
            self._graph,
            producer_name="edgespec",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
        path.write_bytes(model.SerializeToString())


def _type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
