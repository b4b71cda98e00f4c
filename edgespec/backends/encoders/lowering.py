"""An encoder as stock ONNX operators, which both ONNX Runtime and TensorRT take."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.encoders.layout import MODEL_FILE, input_name, output_name
from edgespec.backends.onnxruntime.layout import DATA_FILE
from edgespec.backends.onnxruntime.writer import ModelWriter
from edgespec.bundle.encoder import ops
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.tensors import Tensor, WeightWriter


class Lowering:
    """Matrix multiplications are in `products`. Norms and the residual stream are float32."""

    def __init__(
        self,
        stored: StoredEncoder,
        folder: Path,
        products: type = np.float32,
        sequences: int | str = "sequences",
    ) -> None:
        self.graph, self.weights, self.products = stored.graph, stored.weights, products
        self.model, self._folder = ModelWriter(), folder
        self._sequences = sequences
        self._data = WeightWriter(folder / DATA_FILE)

    def write(self) -> None:
        model, graph = self.model, self.graph
        names = {
            name: model.input(input_name(name), np.float32, [self._sequences, "rows", width])
            for name, width in graph.inputs.items()
        }
        lowerings: dict[type, Callable[..., str]] = {
            ops.Linear: self.linear,
            ops.Norm: self.norm,
            ops.Affine: lambda op, x: self.affine(x, op.gain, op.bias),
            ops.Activation: self.activation,
            ops.Clip: lambda op, x: model.node("Clip", x, *op.bounds),
            ops.Add: lambda _, a, b: model.node("Add", a, b),
            ops.Multiply: lambda _, a, b: model.node("Mul", a, b),
            ops.Rope: self.rope,
            ops.Attention: self.attention,
            ops.Merge: self.merge,
        }
        for op in graph.operations:
            names[op.output] = lowerings[type(op)](op, *(names[name] for name in op.inputs))
        for name, value in graph.outputs.items():
            width, stride = graph.shapes[value]
            rows = "rows" if stride == 1 else f"rows_by_{stride}"
            result = model.node("Identity", names[value], named=output_name(name))
            model.output(result, np.float32, [self._sequences, rows, width])
        model.save(self._folder / MODEL_FILE)

    def stored(self, name: str, array: NDArray[Any]) -> str:
        return self.model.external(self._data.write(name, array))

    def vector(self, tensor: Tensor) -> str:
        return self.model.constant(self.weights.read(tensor))

    def narrowed(self, x: str) -> str:
        return x if self.products == np.float32 else self.model.cast(x, self.products)

    def widened(self, x: str) -> str:
        return x if self.products == np.float32 else self.model.cast(x)

    def affine(self, x: str, gain: Tensor | None, bias: Tensor | None) -> str:
        for kind, tensor in (("Mul", gain), ("Add", bias)):
            x = x if tensor is None else self.model.node(kind, x, self.vector(tensor))
        return x

    def linear(self, op: ops.Linear, x: str) -> str:
        floats: NDArray[Any] = op.floats(self.weights).T.astype(self.products)
        y = self.model.node("MatMul", self.narrowed(x), self.stored(f"{op.output}.weight", floats))
        return self.affine(self.widened(y), None, op.bias)

    def norm(self, op: ops.Norm, x: str) -> str:
        model, width = self.model, self.graph.shapes[op.output].width
        x = x if op.size == width else model.reshape(x, 0, 0, width // op.size, op.size)
        if op.centred:
            gain = self.vector(op.gain) if op.gain else model.constant(np.ones(op.size))
            bias = self.vector(op.bias) if op.bias else model.constant(np.zeros(op.size))
            y = model.node("LayerNormalization", x, gain, bias, axis=-1, epsilon=op.epsilon)
        else:
            square = model.node("ReduceMean", model.node("Mul", x, x), axes=[-1])
            y = model.node("Div", x, model.node("Sqrt", model.node("Add", square, op.epsilon)))
            y = self.affine(y, op.gain, op.bias)
        return y if op.size == width else model.reshape(y, 0, 0, width)

    def activation(self, op: ops.Activation, x: str) -> str:
        node = self.model.node
        if op.function == "relu":
            return node("Relu", x)
        if op.function == "silu":
            return node("Mul", x, node("Sigmoid", x))
        if op.function == "gelu":
            odd = node("Erf", node("Div", x, math.sqrt(2)))
        else:
            cubic = node("Mul", x, node("Add", node("Mul", node("Mul", x, x), 0.044715), 1.0))
            odd = node("Tanh", node("Mul", cubic, math.sqrt(2 / math.pi)))
        return node("Mul", node("Mul", x, node("Add", odd, 1.0)), 0.5)

    def rope(self, op: ops.Rope, x: str, cos: str, sin: str) -> str:
        model, node, half = self.model, self.model.node, op.span // 2
        width, pairs = (self.graph.shapes[name].width for name in op.inputs[:2])
        cos, sin = (model.reshape(table, 0, 0, 1, pairs // half, half) for table in (cos, sin))
        spans = model.reshape(x, 0, 0, width // (2 * pairs), pairs // half, op.span)
        a, b = model.split(spans, 4, half, half)
        first = node("Sub", node("Mul", a, cos), node("Mul", b, sin))
        second = node("Add", node("Mul", b, cos), node("Mul", a, sin))
        return model.reshape(node("Concat", first, second, axis=4), 0, 0, width)

    def attention(self, op: ops.Attention, q: str, k: str, v: str, mask: str = "") -> str:
        """In the pattern that TensorRT fuses."""
        model, node, width = self.model, self.model.node, self.graph.shapes[op.output].width

        def heads(x: str, order: list[int]) -> str:
            split = model.reshape(self.narrowed(x), 0, 0, op.heads, width // op.heads)
            return node("Transpose", split, perm=order)

        queries = heads(node("Mul", q, op.scale), [0, 2, 1, 3])
        scores = node("MatMul", queries, heads(k, [0, 2, 3, 1]))
        if mask:
            padding = node("Sub", 1.0, model.reshape(mask, 0, 1, 1, -1))
            scores = node("Add", scores, self.narrowed(node("Mul", padding, ops.MASKED_SCORE)))
        mixed = node("MatMul", node("Softmax", scores, axis=-1), heads(v, [0, 2, 1, 3]))
        return self.widened(model.reshape(node("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, width))

    def merge(self, op: ops.Merge, x: str) -> str:
        model, width = self.model, self.graph.shapes[op.output].width
        if not op.mean:
            return model.reshape(x, 0, -1, width)
        groups = model.reshape(x, 0, -1, op.count, width)
        return model.node("ReduceMean", groups, axes=[2], keepdims=0)
