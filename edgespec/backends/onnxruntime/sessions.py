"""A build's sessions, and the caches and states that stay bound to them on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.cursor import lent_caches
from edgespec.backends.onnxruntime.layout import (
    ADVANCE_FILE,
    CACHE,
    DATA_FILE,
    EXPERTS_READ,
    LENT,
    MOVE_FILE,
    PASS_FILE,
    READ_FILE,
    RECORD,
    RECURRENT,
    RESULTS,
    ROWS,
    STREAM,
    TAPPED_PASS_FILE,
    UPDATED,
    WRITE_FILE,
)
from edgespec.backends.onnxruntime.provider import Provider
from edgespec.tree import TOP_K, Predictions

_CACHE_TYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32}
_NO_ROWS = np.empty((0, TOP_K), np.float32)

Inputs = Mapping[str, NDArray[Any]]


class Sessions:
    def __init__(
        self,
        provider: Provider,
        files: BuildFiles,
        threads: int,
        slots: int,
        taps: Sequence[str],
        loans: Sequence[tuple["Sessions", int]],
    ) -> None:
        """`taps` are outputs to fetch. A loan is of the caches of so many attention operators."""
        files.checked_path(DATA_FILE)
        has_streams = any(name.startswith(STREAM) for name in taps)
        model = files.checked_path(TAPPED_PASS_FILE if has_streams else PASS_FILE)
        session = provider.open_session(model, threads)
        declared = [value for value in session.get_inputs() if value.name.startswith(CACHE)]
        forms = [(_CACHE_TYPES[value.type], value.shape[1:]) for value in declared]
        offers = [(lender._caches, count * lender._per_attention) for lender, count in loans]
        if loans:
            memory = lent_caches(offers, forms)
        else:
            memory = [provider.allocate([slots, *shape], dtype) for dtype, shape in forms]
        self._caches: list[tuple[Any, Any]] = list(zip(forms, memory, strict=True))
        # Keys and values, and in fp16 the scales of each.
        self._per_attention: int = 4 if forms and forms[0][0] is np.float16 else 2
        caches = {value.name: each for value, each in zip(declared, memory, strict=True)}
        sizes = (value.shape[1] for value in session.get_outputs() if value.name == "logits")
        self.vocab_size: int = next(sizes, 0)
        self._taps = list(dict.fromkeys(taps))
        records = [value.name for value in session.get_outputs() if value.name.startswith(RECORD)]
        self._records = dict.fromkeys(records)
        self._results = [EXPERTS_READ, *self._taps, *records, *(RESULTS if self.vocab_size else ())]
        self._provider = provider
        parts = [
            (ROWS + v.name, _CACHE_TYPES[v.type], (KV_BLOCK_TOKENS, *v.shape[1:]))
            for v in session.get_inputs()
            if v.name in caches
        ]
        self._kv_block, self._parts = np.dtype(parts), [name for name, *_ in parts]
        self.kv_block_bytes = self._kv_block.itemsize
        self._recurrent = {
            value.name: provider.allocate(value.shape, np.float32)
            for value in session.get_inputs()
            if value.name.startswith(RECURRENT)
        }
        self._snapshot = np.dtype([(n, np.float32, s.shape()) for n, s in self._recurrent.items()])
        self.snapshot_bytes = self._snapshot.itemsize
        self.clear_recurrent_states()
        bound = caches | _read_only_caches(session, offers) | self._recurrent
        self._pass = _BoundSession(session, provider.device, bound, self._results)
        # The library itself copies only whole tensors to and from a device.
        self._copiers: dict[str, _BoundSession] = {}
        if caches and not loans:
            for name, results in ((MOVE_FILE, []), (READ_FILE, self._parts), (WRITE_FILE, [])):
                copier = provider.open_session(files.checked_path(name), threads=1)
                self._copiers[name] = _BoundSession(copier, provider.device, caches, results)
        if self._recurrent:
            advance = provider.open_session(files.checked_path(ADVANCE_FILE), threads)
            self._advance = _BoundSession(advance, provider.device, self._recurrent, [])
        #: By the last pass.
        self.experts_read = 0
        self._device_logits: Any = None
        self._logits: NDArray[np.float32] | None = None

    def run_pass(self, inputs: Inputs) -> tuple[Predictions, dict[str, NDArray[np.float32]]]:
        """With the tapped values, by name."""
        self._device_logits = self._logits = None
        self._records = dict.fromkeys(self._records)
        with self._provider.explaining_errors():
            results = dict(zip(self._results, self._pass.run(inputs), strict=True))
            self._device_logits = results.pop("logits", None)
            self._records = {name: results.pop(name) for name in self._records}
            found = {name: value.numpy() for name, value in results.items()}
        self.experts_read = int(found[EXPERTS_READ].sum())
        ids, logits, probabilities = (found.get(name, _NO_ROWS) for name in RESULTS[1:])
        # The CUDA provider's TopK leaves equal logits in the order of its threads.
        order = np.lexsort((ids, -logits))
        predictions = Predictions(
            np.take_along_axis(ids, order, 1).astype(np.int32),
            np.take_along_axis(probabilities, order, 1),
        )
        return predictions, {name: found[name] for name in self._taps}

    def logits(self) -> NDArray[np.float32]:
        """Of the last pass's asked rows. They leave the device only if they are needed."""
        if self._logits is None:
            with self._provider.explaining_errors():
                self._logits = self._device_logits.numpy()
        return self._logits

    def move(self, sources: NDArray[np.int64], slots: NDArray[np.int64]) -> None:
        self._copy(MOVE_FILE, {"sources": sources, "slots": slots[:, None]})

    def advance(self, path: Sequence[int]) -> None:
        """The recurrent states, by these rows of the last pass."""
        if self._recurrent and len(path):
            with self._provider.explaining_errors():
                self._advance.run({"path": np.array(path, np.int64)}, self._records)

    def clear_recurrent_states(self) -> None:
        with self._provider.explaining_errors():
            for state in self._recurrent.values():
                state.update_inplace(np.zeros(state.shape(), np.float32))

    def save_snapshot(self, to: NDArray[np.uint8]) -> None:
        (parts,) = to.view(self._snapshot)
        with self._provider.explaining_errors():
            for name, state in self._recurrent.items():
                parts[name] = state.numpy()

    def restore_snapshot(self, saved: NDArray[np.uint8]) -> None:
        (parts,) = saved.view(self._snapshot)
        with self._provider.explaining_errors():
            for name, state in self._recurrent.items():
                state.update_inplace(np.ascontiguousarray(parts[name]))

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        copied = self._copy(READ_FILE, {"sources": _slots_of(kv_block)})
        for name, rows in zip(self._parts, copied, strict=True):
            to.view(self._kv_block)[name][0] = rows

    def restore_kv_block(self, kv_block: int, saved: NDArray[np.uint8]) -> None:
        rows = {name: saved.view(self._kv_block)[name][0] for name in self._parts}
        self._copy(WRITE_FILE, rows | {"slots": _slots_of(kv_block)[:, None]})

    def _copy(self, kind: str, inputs: Inputs) -> list[NDArray[Any]]:
        """A graph without attention has nothing to copy."""
        with self._provider.explaining_errors():
            results = self._copiers[kind].run(inputs) if self._copiers else []
            return [value.numpy() for value in results]


def _read_only_caches(
    session: Any, offers: Sequence[tuple[Sequence[tuple[Any, Any]], int]]
) -> dict[str, Any]:
    offered, found = [each for caches, count in offers for each in caches[:count]], {}
    for value in session.get_inputs():
        if value.name.startswith(LENT):
            rest = offered[int(value.name.removeprefix(LENT)) :]
            form = _CACHE_TYPES[value.type], value.shape[1:]
            (found[value.name],) = lent_caches([(rest, len(rest))], [form])
    return found


def _slots_of(kv_block: int) -> NDArray[np.int64]:
    return np.arange(KV_BLOCK_TOKENS, dtype=np.int64) + kv_block * KV_BLOCK_TOKENS


class _BoundSession:
    def __init__(
        self, session: Any, device: str, caches: Mapping[str, Any], results: Sequence[str]
    ) -> None:
        self._session = session
        self._device = device
        self._results = results
        # A graph without attention takes only some of a pass's inputs.
        self._inputs = [value.name for value in session.get_inputs() if value.name not in caches]
        self._binding = session.io_binding()
        # First, because outputs come back in the order in which they were first bound.
        self._bind_results()
        outputs = {value.name for value in session.get_outputs()}
        for name, cache in caches.items():
            self._binding.bind_ortvalue_input(name, cache)
            if UPDATED + name in outputs:
                self._binding.bind_ortvalue_output(UPDATED + name, cache)

    def run(self, inputs: Inputs, on_device: Mapping[str, Any] | None = None) -> list[Any]:
        """The results are OrtValues on the device, and last until the next run."""
        for name in self._inputs:
            if on_device and name in on_device:
                self._binding.bind_ortvalue_input(name, on_device[name])
            else:
                self._binding.bind_cpu_input(name, np.ascontiguousarray(inputs[name]))
        self._bind_results()
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return list(self._binding.get_outputs()[: len(self._results)])

    def _bind_results(self) -> None:
        """Before each run: otherwise the last results, with their shapes, would stay bound."""
        for name in self._results:
            self._binding.bind_output(name, self._device, 0)
