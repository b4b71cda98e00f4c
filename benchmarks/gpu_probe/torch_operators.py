"""PyTorch's counterparts of our operators. They run on its CPU too, which rehearses them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_probe.steps import Timer, burst_timer
from edgespec.bundle.tensors import Floats, Matrix, WeightFile
from edgespec.selftest.shapes import Shape

Operator = Callable[[], Any]

# The widest loads of its CUDA kernel. The inputs must be a multiple of 16 times this.
_INNER_TILES = 8


class Int4Product:
    """`_weight_int4pack_mm` on one of our matrices, with the same groups."""

    def __init__(self, matrix: Matrix, weights: WeightFile, device: str) -> None:
        assert matrix.scales
        assert matrix.offsets
        self._matrix, self._device = matrix, device
        pairs = torch.from_numpy(weights.read(matrix.values).view(np.uint8)).to(device)
        even, odd = pairs & 15, pairs >> 4
        if device == "cuda":
            # It wants the even input in the high nibble.
            self._packed = torch._convert_weight_to_int4pack(even << 4 | odd, _INNER_TILES)
            self._multiply = torch._weight_int4pack_mm
        else:
            nibbles = torch.stack([even, odd], dim=-1).flatten(1).int()
            self._packed = torch._convert_weight_to_int4pack_for_cpu(nibbles, _INNER_TILES)
            self._multiply = torch._weight_int4pack_mm_for_cpu
        # Its weight is (nibble - 8) x scale + zero, and its groups are [group, output, 2].
        scales, offsets = (weights.read(t).T.astype(np.float32) for t in matrix.tensors[1:])
        groups = np.stack([scales, offsets + 8 * scales], axis=-1)
        self._groups = torch.from_numpy(groups).to(device, torch.bfloat16).contiguous()

    def of(self, x: Floats) -> Floats:
        result: Floats = self._on(torch.from_numpy(x))().float().cpu().numpy()
        return result

    def at(self, rows: int) -> Operator:
        return self._on(torch.randn(rows, self._matrix.inputs))

    def _on(self, x: Any) -> Operator:
        x = x.to(self._device, torch.bfloat16)
        return lambda: self._multiply(x, self._packed, self._matrix.group_size, self._groups)


def fp16_product(matrix: Matrix, rows: int, device: str) -> Operator:
    """cuBLAS, with weights of the same sizes."""
    x, weight = (_halves(device, count, matrix.inputs) for count in (rows, matrix.outputs))
    weight *= matrix.inputs**-0.5
    return lambda: torch.nn.functional.linear(x, weight)


def attention(shape: Shape, rows: int, context: int, device: str) -> Operator:
    """A mask would cost it its fastest kernel, so it gets none. Nor does it write the cache."""
    queries = _halves(device, 1, shape.heads, rows, shape.head_dim)
    keys, values = (
        _halves(device, 1, shape.kv_heads, context + rows, shape.head_dim) for _ in "kv"
    )
    # The heads that share keys become rows of one head, so that the keys are read once.
    queries = queries.reshape(1, shape.kv_heads, -1, shape.head_dim)
    return lambda: torch.nn.functional.scaled_dot_product_attention(queries, keys, values)


def timer(operators: list[Operator], device: str) -> Timer:
    """Of all in turn, as one CUDA graph."""

    def run_all() -> None:
        for operator in operators:
            operator()

    if device != "cuda":
        return burst_timer(run_all, lambda: None)
    # Libraries make their handles and workspaces at first use, which a capture does not allow.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run_all()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        run_all()
    # A graph does not keep its inputs alive, but the operators do.
    return burst_timer(lambda: (graph.replay(), operators), torch.cuda.synchronize)


def has_cuda() -> bool:
    return bool(torch.cuda.is_available())


def _halves(device: str, *sizes: int) -> Any:
    return torch.randn(*sizes, dtype=torch.float16, device=device)
