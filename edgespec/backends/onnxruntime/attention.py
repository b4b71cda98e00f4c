"""TreeAttention and SharedAttention as stock operators, and the models that copy KV slots."""

import numpy as np
from numpy.typing import DTypeLike

from edgespec.backends.onnxruntime.functions import Functions
from edgespec.backends.onnxruntime.layout import CACHE, LENT, ROWS, UPDATED
from edgespec.backends.onnxruntime.writer import ModelWriter, Shape
from edgespec.bundle.ops import SharedAttention, TreeAttention
from edgespec.bundle.tensors import Tensor

# The reference halves a row until it is below 2^15, which takes any float32 at most 113 turns.
_CACHE_SCALES = 2.0 ** np.arange(1, 114)
_CACHE_THRESHOLDS = 2.0**14 * _CACHE_SCALES

_Attention = TreeAttention | SharedAttention
_Form = tuple[DTypeLike, Shape]
#: The keys and the values. In fp16, each is a cache and that of its scales.
_Parts = tuple[list[str], list[str]]
#: The cosines and the sines.
_Rotation = tuple[str, str]


class AttentionLowering:
    def __init__(self, functions: Functions, cache_bits: int) -> None:
        self._functions, self._model, self._cache_bits = functions, functions.model, cache_bits
        self.caches: dict[str, _Form] = {}
        #: By each TreeAttention.
        self._written: list[_Parts] = []
        self._rotations: dict[tuple[Tensor, str, str | None], _Rotation] = {}

    def add(self, op: TreeAttention, x: str, shifts: str | None, *, is_read: bool) -> str:
        model, node, functions = self._model, self._model.node, self._functions
        counts = [op.heads, op.kv_heads, op.kv_heads, *[op.heads] * op.output_gate]
        by_head = model.reshape(x, -1, sum(counts), op.head_dim)
        queries, keys, values, *gates = model.split(by_head, 1, *counts)
        turning = self._rotation(op, self._positions(), shifts)
        keys = self._rotate(op, functions.rms_norm(keys, op.key_norm, op.epsilon), turning)
        if op.value_norm:
            values = functions.normalised(values, op.epsilon)
        # A share of 0 would not hide a NaN value from other branches, but the mask hides a NaN key.
        values, fault = functions.without_faults(values)
        self._written.append((self._store(op, node("Add", keys, fault)), self._store(op, values)))
        if not is_read:
            return ""
        mask = None if op.bidirectional else "visible_in_images" if op.mutual_images else "visible"
        y = self._attend_in_tree(op, queries, turning, self._written[-1], mask)
        for gate in gates:
            y = node("Mul", y, node("Sigmoid", model.reshape(gate, -1, op.output_width)))
        return y

    def add_shared(self, op: SharedAttention, x: str) -> str:
        queries = self._model.reshape(x, -1, op.heads, op.head_dim)
        if op.past_only:
            return self._attend_to_past(op, queries)
        turning = self._rotation(op, self._positions())
        return self._attend_in_tree(op, queries, turning, self._written[op.source], "visible")

    def move_model(self) -> ModelWriter:
        model = ModelWriter()
        sources = model.input("sources", np.int64, ["rows"])
        for name, form in self.caches.items():
            _write_slots(model, name, form, model.node("Gather", model.input(name, *form), sources))
        return model

    def read_model(self) -> ModelWriter:
        model = ModelWriter()
        sources = model.input("sources", np.int64, ["rows"])
        for name, (dtype, shape) in self.caches.items():
            model.output(ROWS + name, dtype, ["rows", *shape[1:]])
            model.node("Gather", model.input(name, dtype, shape), sources, named=ROWS + name)
        return model

    def write_model(self) -> ModelWriter:
        model = ModelWriter()
        for name, (dtype, shape) in self.caches.items():
            rows = model.input(ROWS + name, dtype, ["rows", *shape[1:]])
            _write_slots(model, name, (dtype, shape), rows)
        return model

    def _attend_in_tree(
        self, op: _Attention, queries: str, turning: _Rotation, parts: _Parts, mask: str | None
    ) -> str:
        """`mask` names the input that says what each row sees."""
        model, node, positions = self._model, self._model.node, self._positions()
        start, span, masks = model.integers(0), model.input("span", np.int64, [1]), []
        if op.window:
            start = self._window_start(op, model.input("least_position", np.int64, [1]))
            others = node("Slice", model.input("slot_positions", np.float32, ["used"]), start, span)
            distances = node("Sub", model.reshape(positions, -1, 1), others)
            masks.append(node("Less", distances, op.window))
        if mask:
            visible = model.input(mask, np.bool_, ["rows", "used"])
            if op.window:
                visible = node("Slice", visible, start, span, model.integers(1))
            masks.append(visible)
        keys, values = (self._load(part, start, span) for part in parts)
        return self._attend(op, queries, turning, keys, values, masks)

    def _attend_to_past(self, op: SharedAttention, queries: str) -> str:
        model, node, forms = self._model, self._model.node, self._forms(op)
        length = model.input("past_length", np.int64, [1])
        start = self._window_start(op, length) if op.window else model.integers(0)
        # Not every kernel takes an empty tensor, so an empty cache lends a slot that is ignored.
        stop = node("Max", length, model.integers(1))
        first = 2 * len(forms) * op.source
        lent = [model.input(f"{LENT}{first + i}", *form) for i, form in enumerate(2 * forms)]
        keys, values = (
            self._load(p, start, stop) for p in (lent[: len(forms)], lent[len(forms) :])
        )
        y = self._attend(op, queries, self._rotation(op, model.cast(length)), keys, values, [])
        return node("Where", node("Greater", length, model.integers(0)), y, 0)

    def _attend(
        self,
        op: _Attention,
        queries: str,
        turning: _Rotation,
        keys: str,
        values: str,
        masks: list[str],
    ) -> str:
        model, node = self._model, self._model.node
        queries = self._functions.rms_norm(queries, op.query_norm, op.epsilon)
        queries = self._rotate(op, queries, turning)
        # [kv_heads, queries of that head, rows, span]: MatMul broadcasts over the second axis.
        queries = model.reshape(queries, -1, op.kv_heads, op.heads // op.kv_heads, op.head_dim)
        queries = node("Transpose", node("Mul", queries, op.scale), perm=[1, 2, 0, 3])
        scores = node("MatMul", queries, node("Transpose", keys, perm=[1, 2, 3, 0]))
        for mask in masks:
            scores = node("Where", mask, scores, -np.inf)
        shares = node("Softmax", scores, axis=-1)
        attended = node("MatMul", shares, node("Transpose", values, perm=[1, 2, 0, 3]))
        return model.reshape(node("Transpose", attended, perm=[2, 0, 1, 3]), -1, op.output_width)

    def _positions(self) -> str:
        return self._model.input("positions", np.float32, ["rows"])

    def _window_start(self, op: _Attention, least_position: str) -> str:
        """The first slot that any row sees. Those before the rows' own hold their positions."""
        model = self._model
        earliest = model.node("Sub", least_position, model.integers(op.window - 1))
        return model.node("Max", earliest, model.integers(0))

    def _rotation(self, op: _Attention, positions: str, shifts: str | None = None) -> _Rotation:
        model, node = self._model, self._model.node
        if (key := (op.frequencies, positions, shifts)) not in self._rotations:
            turns = model.reshape(positions, -1, 1, 1)
            if shifts:
                turns = node("Add", turns, model.reshape(shifts, -1, 1, op.head_dim // 2))
            angles = node("Mul", turns, self._functions.weights.vector(op.frequencies))
            self._rotations[key] = node("Cos", angles), node("Sin", angles)
        return self._rotations[key]

    def _rotate(self, op: _Attention, vectors: str, turning: _Rotation) -> str:
        model, node, (cos, sin) = self._model, self._model.node, turning
        a, b = model.split(vectors, 2, *[op.head_dim // 2] * 2)
        first = node("Sub", node("Mul", a, cos), node("Mul", b, sin))
        second = node("Add", node("Mul", b, cos), node("Mul", a, sin))
        return node("Concat", first, second, axis=2)

    def _forms(self, op: _Attention) -> list[_Form]:
        """Of the keys' parts, or of the values'."""
        slots: Shape = ["capacity", op.kv_heads, 1]
        if self._cache_bits == 32:
            return [(np.float32, [*slots, op.head_dim])]
        return [(np.float16, [*slots, op.head_dim]), (np.float32, [*slots, 1])]

    def _store(self, op: TreeAttention, rows: str) -> list[str]:
        """Returns the updated parts."""
        model, node = self._model, self._model.node
        parts = [rows := model.reshape(rows, -1, op.kv_heads, 1, op.head_dim)]
        if self._cache_bits != 32:
            largest = node("ReduceMax", node("Abs", rows), axes=[-1])
            reached = node("GreaterOrEqual", largest, model.constant(_CACHE_THRESHOLDS))
            candidates = node("Where", reached, model.constant(_CACHE_SCALES), 1)
            scales = node("ReduceMax", candidates, axes=[-1])
            parts = [model.cast(node("Div", rows, scales), np.float16), scales]
        updated = []
        for part, form in zip(parts, self._forms(op), strict=True):
            self.caches[name := f"{CACHE}{len(self.caches)}"] = form
            updated.append(_write_slots(model, name, form, part))
        return updated

    def _load(self, parts: list[str], start: str, stop: str) -> str:
        """[slots, kv_heads, 1, head_dim]"""
        model = self._model
        stored, *scales = (model.node("Slice", part, start, stop) for part in parts)
        return model.node("Mul", model.cast(stored), *scales) if scales else stored


def _write_slots(model: ModelWriter, cache: str, form: _Form, rows: str) -> str:
    """ScatterND copies nothing else when its input and its output are the same memory."""
    slots = model.input("slots", np.int64, ["rows", 1])
    model.output(UPDATED + cache, *form)
    return model.node("ScatterND", model.input(cache, *form), slots, rows, named=UPDATED + cache)
