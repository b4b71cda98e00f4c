"""TreeConvolution and TreeDeltaNet as stock operators.

A pass leaves the states alone, and records what each row would add. A second model advances the
states along the kept path from those records.
"""

import numpy as np

from edgespec.backends.onnxruntime.functions import Functions
from edgespec.backends.onnxruntime.layout import RECORD, RECURRENT, UPDATED
from edgespec.backends.onnxruntime.writer import ModelWriter
from edgespec.bundle.ops import TreeConvolution, TreeDeltaNet
from edgespec.bundle.ops.tree_convolution import MAX_TAPS


class RecurrenceLowering:
    def __init__(self, functions: Functions) -> None:
        self._functions, self._model = functions, functions.model
        self.advance_model = ModelWriter()
        self._states = self._records = 0

    def add_convolution(self, op: TreeConvolution, x: str) -> str:
        model, node, functions = self._model, self._model.node, self._functions
        if op.gated:
            b, c, z = model.split(x, 1, *[op.width] * 3)
            x = node("Mul", b, z)
        else:
            x = functions.columns(x, 0, op.width)
        state = self._new_state(op)
        ancestors = model.input("ancestors", np.int64, [MAX_TAPS, "rows"])
        nearest = node("Slice", ancestors, *map(model.integers, (-op.taps, MAX_TAPS)))
        # A negative row counts from the end, which is where the kept inputs are.
        taps = node("Gather", node("Concat", x, state, axis=0), nearest)
        weight = model.reshape(functions.weights.vector(op.weight), op.taps, 1, op.width)
        y = node("ReduceSum", node("Mul", taps, weight), model.integers(0), keepdims=0)
        if op.bias is not None:
            y = node("Add", y, functions.weights.vector(op.bias))

        later = self.advance_model
        whole = later.node("Concat", state, self._record(x, ["rows", op.width], 0), axis=0)
        bounds = map(later.integers, (1 - op.taps, np.iinfo(np.int64).max))
        later.node("Slice", whole, *bounds, named=UPDATED + state)
        return node("Mul", c, y) if op.gated else functions.silu(y)

    def add_delta_net(self, op: TreeDeltaNet, x: str, z: str, rates: str) -> str:
        """All rows at once. With D[i, j] the decay from row j to its descendant i:

            delta[i] = beta[i] (v[i] - S'k[i] decayed to i - sum of D[i, j] (k[i].k[j]) delta[j])
            o[i] = S'q[i] decayed to i + sum of D[i, j] (q[i].k[j]) delta[j]

        The first sum is over i's ancestors, and the second takes in i too.
        """
        model, node, functions = self._model, self._model.node, self._functions
        heads, state = op.value_heads, self._new_state(op)
        # A weight of 0 would not hide a NaN from other branches, so it is added afterwards.
        both, faults = functions.without_faults(node("Concat", x, rates, axis=1))
        keys_width = op.key_heads * op.key_dim
        q, k, v, b, a = model.split(both, 1, keys_width, keys_width, op.output_width, heads, heads)
        q, k, v = self._unit(op, q), self._unit(op, k), self._by_head(v, heads)
        beta = node("Sigmoid", self._by_head(b, heads))
        rate = node("Softplus", node("Add", a, functions.weights.vector(op.rate_bias)))
        log_alpha = self._by_head(node("Mul", rate, functions.weights.vector(op.decay)), heads)

        lineage = model.input("lineage", np.float32, ["rows", "rows"])
        since_kept = node("Exp", node("MatMul", lineage, log_alpha))
        decays = node("Mul", _decays(model, lineage, log_alpha), lineage)
        keys = node("Transpose", k, perm=[0, 2, 1])
        overlaps = node("Mul", node("Mul", node("MatMul", k, keys), decays), beta)
        known = node("Sub", v, node("Mul", node("MatMul", k, state), since_kept))
        delta = node("MatMul", self._inverse(overlaps), node("Mul", known, beta))
        from_kept = node("Mul", node("MatMul", q, state), since_kept)
        from_rows = node("MatMul", node("Mul", node("MatMul", q, keys), decays), delta)
        spoilt = self._inherited(faults, lineage)
        o = node("Add", node("Mul", node("Add", from_kept, from_rows), op.key_dim**-0.5), spoilt)

        self._replay(op, state, log_alpha, k, node("Add", delta, spoilt))
        y = node("Transpose", functions.rms_norm(o, op.norm, op.epsilon), perm=[1, 0, 2])
        return node("Mul", model.reshape(y, -1, op.output_width), functions.silu(z))

    def _replay(self, op: TreeDeltaNet, state: str, *recorded: str) -> None:
        later, node = self.advance_model, self.advance_model.node
        log_alpha, k, delta = (
            self._record(value, [op.value_heads, "rows", width], 1)
            for value, width in zip(recorded, (1, op.key_dim, op.value_dim), strict=True)
        )
        after = node("CumSum", log_alpha, later.constant(1, np.int64), exclusive=1, reverse=1)
        keys = node("Transpose", node("Mul", k, node("Exp", after)), perm=[0, 2, 1])
        decayed = node("Mul", state, node("Exp", node("ReduceSum", log_alpha, later.integers(1))))
        node("Add", decayed, node("MatMul", keys, delta), named=UPDATED + state)

    def _inverse(self, overlaps: str) -> str:
        """Of the identity plus what lies below their diagonal, for blocks that double in size.

        A series of powers would be shorter, and would lose all digits where keys repeat.
        """
        model, node = self._model, self._model.node
        levels = model.input("levels", np.int64, ["rows", "rows"])
        diagonal = model.cast(node("Equal", levels, model.integers(-1)))
        identity = node("Expand", diagonal, node("Shape", overlaps))

        def join_blocks(level: str, inverse: str) -> str:
            between = node("Where", node("Equal", levels, level), overlaps, 0)
            return node("Sub", inverse, node("MatMul", node("MatMul", inverse, between), inverse))

        return model.loop(model.input("level_count", np.int64, [1]), identity, join_blocks, rank=3)

    def _inherited(self, faults: str, lineage: str) -> str:
        """[rows, 1]: NaN for a row with a fault and for its descendants, and else 0."""
        model, node = self._model, self._model.node
        own = model.cast(node("IsNaN", node("ReduceSum", faults, model.integers(1))))
        return node("Where", node("Greater", node("MatMul", lineage, own), 0), np.nan, 0)

    def _by_head(self, x: str, heads: int) -> str:
        """[heads, rows, columns]"""
        return self._model.node("Transpose", self._model.reshape(x, 0, heads, -1), perm=[1, 0, 2])

    def _unit(self, op: TreeDeltaNet, x: str) -> str:
        """[value heads, rows, key_dim]"""
        model, node, x = self._model, self._model.node, self._by_head(x, op.key_heads)
        squares = node("ReduceSum", node("Mul", x, x), model.integers(2))
        shared = np.arange(op.value_heads) // (op.value_heads // op.key_heads)
        unit = node("Div", x, node("Sqrt", node("Add", squares, 1e-6)))
        return node("Gather", unit, model.integers(*shared))

    def _new_state(self, op: TreeConvolution | TreeDeltaNet) -> str:
        name, shape = f"{RECURRENT}{self._states}", op.cache_type(32)[1]
        self._states += 1
        self.advance_model.input(name, np.float32, shape)
        self.advance_model.output(UPDATED + name, np.float32, shape)
        return self._model.input(name, np.float32, shape)

    def _record(self, value: str, shape: list[int | str], row_axis: int) -> str:
        """Returns the kept path's rows of it, in the model that advances."""
        name, later = f"{RECORD}{self._records}", self.advance_model
        self._records += 1
        self._model.output(name, np.float32, shape)
        self._model.node("Identity", value, named=name)
        path = later.input("path", np.int64, ["kept"])
        return later.node("Gather", later.input(name, np.float32, shape), path, axis=row_axis)


def _decays(model: ModelWriter, lineage: str, log_alpha: str) -> str:
    """[heads, rows, rows]. A difference of running sums would round by the size of the sums."""
    node = model.node
    outside = node("Transpose", node("Sub", 1, lineage))
    along = node("Mul", lineage, node("Transpose", log_alpha, perm=[0, 2, 1]))
    return node("Exp", node("MatMul", along, outside))
