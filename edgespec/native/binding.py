"""The ctypes binding of kernels/include/edgespec.h. Types and shapes are checked here."""

import contextlib
import ctypes
import filecmp
import functools
import itertools
import sys
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import edgespec.native
from edgespec.errors import BackendError, TooLittleMemoryError
from edgespec.tree import MAX_TREE_ROWS, NO_STATES, TOP_K, Predictions, StateRows, Tree

ABSENT = -1
CPU_ALTERNATING = 1
CHANCE_WEIGHTS = (2, 2048)
MERGE_WEIGHTS = (2, 512)
PRIOR_WORDS = 8
_OUT_OF_MEMORY, _PREEMPTED = 2, 3


def _fields(ctype: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, ctype) for name in names.split()]


class ValueRecord(ctypes.Structure):
    _fields_ = _fields(c_int32, "buffer width")


class MatrixRecord(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "offset bytes stride"),
        *_fields(c_int32, "count bits group_size outputs inputs layout"),
    )


class VectorRecord(ctypes.Structure):
    _fields_ = _fields(c_int64, "offset bytes")


class OperatorRecord(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char * 24),
        ("output", ValueRecord),
        ("values", ValueRecord * 3),
        ("matrices", MatrixRecord * 3),
        ("vectors", VectorRecord * 5),
        ("integers", c_int32 * 10),
        ("floats", c_float * 4),
    )


class PreemptedError(Exception):
    """A step was broken off, and has left the cache as it was."""


class _CpuOptions(ctypes.Structure):
    _fields_ = (
        ("isa", ctypes.c_char * 16),
        *_fields(c_int32, "threads context cache_bits dense_experts state_width"),
    )


class _LentCaches(ctypes.Structure):
    _fields_ = (("owner", c_void_p), ("count", c_int32))


class _CpuSharing(ctypes.Structure):
    _fields_ = (("target", c_void_p), ("caches", POINTER(_LentCaches)), ("count", c_int32))


class SamplingRecord(ctypes.Structure):
    _fields_ = (
        ("seed", c_uint64),
        *_fields(c_double, "temperature top_p min_p repetition_penalty"),
        ("top_k", c_int32),
    )


class _Cactus(ctypes.Structure):
    _fields_ = (("delta", c_double), ("drafted", POINTER(c_int32)), ("count", c_int32))


_POINTER, _INT = c_void_p, c_int32
_CHECKED_FUNCTIONS = {
    "es_cpu_create": [
        POINTER(_CpuOptions),
        c_char_p,
        _INT,
        _POINTER,
        c_int64,
        POINTER(_CpuSharing),
        _POINTER,
    ],
    "es_cpu_step": [*[_POINTER] * 3, _INT, _INT, _POINTER, _INT, _INT, _POINTER, _POINTER],
    "es_cpu_watch": [_POINTER, POINTER(c_int32)],
    "es_cpu_states": [_POINTER, _INT, _INT, _POINTER],
    "es_cpu_keep": [_POINTER, _POINTER, _INT],
    "es_cpu_rewind": [_POINTER, _INT, _POINTER],
    "es_cpu_snapshot_bytes": [_POINTER, _POINTER],
    "es_cpu_save_snapshot": [_POINTER, _POINTER],
    "es_cpu_restore_snapshot": [_POINTER, _INT, _POINTER],
    "es_cpu_kv_block_bytes": [_POINTER, _POINTER],
    "es_cpu_save_kv_block": [_POINTER, _INT, _POINTER],
    "es_cpu_restore_kv_block": [_POINTER, _INT, _POINTER],
    "es_cpu_logits": [_POINTER, _INT, _POINTER],
    "es_cpu_experts_read": [_POINTER, _POINTER],
    "es_cpu_seconds": [_POINTER, _POINTER],
    "es_cpu_use_threads": [_POINTER, _INT],
    "es_cpu_stream_weights": [_POINTER, _INT],
    "es_sample": [
        _POINTER,
        _INT,
        POINTER(SamplingRecord),
        _INT,
        _POINTER,
        _INT,
        POINTER(_Cactus),
        _POINTER,
    ],
    "es_adaptive_create": [_INT, _POINTER, _POINTER, c_int64, _POINTER],
    "es_adaptive_weights": [_POINTER, _POINTER],
    "es_adaptive_begin": [_POINTER, _POINTER, _INT, c_double, c_uint64, _INT],
    "es_adaptive_extend": [_POINTER, _POINTER, _INT],
    "es_adaptive_observe_prompt": [_POINTER, _INT, _INT, _POINTER, _POINTER],
    "es_adaptive_observe": [_POINTER, _POINTER, _POINTER, _INT, _POINTER, _POINTER],
    "es_adaptive_draft": [_POINTER, _INT, _POINTER, _POINTER, _POINTER, _POINTER],
    "es_adaptive_merge_with_head": [_POINTER, _POINTER],
    "es_adaptive_merging_weights": [_POINTER, _POINTER],
    "es_adaptive_frontier": [_POINTER, _INT, _POINTER, _POINTER, _POINTER, _POINTER],
    "es_adaptive_add_guesses": [_POINTER, _POINTER, _POINTER, _INT, _POINTER, _POINTER],
    "es_noise": [c_uint64, _INT, _POINTER, _INT, _POINTER],
    "es_racer_create": [_INT, _INT, _INT, _POINTER],
    "es_racer_begin": [_POINTER, _POINTER, _INT],
    "es_racer_extend": [_POINTER, _POINTER, _INT],
    "es_racer_observe": [_POINTER, _POINTER, _POINTER, _INT],
    "es_racer_draft": [_POINTER, _INT, _POINTER, _POINTER, _POINTER],
}


def library_path() -> Path:
    # An editable install spreads the package over two folders.
    for folder in edgespec.native.__path__:
        if (path := Path(folder, "libedgespec.so")).exists():
            return path
    # Python started in a clone imports its sources, which hide the installed package.
    for entry in sys.path:
        path = Path(entry, "edgespec", "native", "libedgespec.so")
        with contextlib.suppress(OSError):
            is_same_interface = filecmp.cmp(path.with_name("binding.py"), __file__, shallow=False)
            if is_same_interface and path.exists():
                return path
    raise BackendError(
        "The native library is not built for these sources; run `pip install .` in edgespec's "
        "folder."
    )


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise BackendError(
            f"The native library does not load ({error}); install edgespec again on this machine."
        ) from error

    def check(status: int, *_: object) -> int:
        if status == 0:
            return 0
        if status == _PREEMPTED:
            raise PreemptedError
        reason = library.es_last_error().decode(errors="replace")
        if status == _OUT_OF_MEMORY:
            raise TooLittleMemoryError(f"Memory ran out ({reason}); lower --context or --threads.")
        raise ValueError(reason)

    for name, arguments in _CHECKED_FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes, function.errcheck = arguments, check
    library.es_last_error.restype = library.es_cpu_isa.restype = c_char_p
    for destroy in (library.es_cpu_destroy, library.es_racer_destroy, library.es_adaptive_destroy):
        destroy.argtypes, destroy.restype = [_POINTER], None
    return library


def _ints(values: Sequence[int]) -> Any:
    """ctypes would wrap larger numbers silently."""
    if len(values) and not -(2**31) <= min(values) <= max(values) < 2**31:
        raise ValueError("a number does not fit 32 bits")
    return (c_int32 * len(values))(*values)


def _address(array: NDArray[Any], dtype: type, shape: tuple[int, ...]) -> int:
    if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise ValueError(f"expected a contiguous {dtype.__name__} array of shape {shape}")
    return int(array.ctypes.data)


def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    names = map(_library().es_cpu_isa, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def sample(
    logits: NDArray[np.float32],
    sampling: SamplingRecord,
    position: int,
    penalised: NDArray[np.int32],
    drafted: Sequence[int] = (),
    cactus_delta: float = 0.0,
) -> int:
    token = c_int32()
    _library().es_sample(
        _address(logits, np.float32, (logits.size,)),
        logits.size,
        sampling,
        position,
        _address(penalised, np.int32, (penalised.size,)),
        penalised.size,
        _Cactus(cactus_delta, _ints(drafted), len(drafted)) if drafted else None,
        byref(token),
    )
    return token.value


def noise(seed: int, position: int, tokens: NDArray[np.int32]) -> NDArray[np.float64]:
    values, address = np.empty(tokens.size), _address(tokens, np.int32, (tokens.size,))
    _library().es_noise(seed, position, address, tokens.size, values.ctypes.data)
    return values


class CpuModel:
    """A plan, its packed weights, and a KV cache."""

    def __init__(
        self,
        plan: bytes,
        weights: NDArray[np.uint8],
        *,
        isa: str,
        threads: int,
        context: int,
        cache_bits: int,
        dense_experts: bool,
        state_width: int = 0,
        target: "CpuModel | None" = None,
        caches: "Sequence[tuple[CpuModel, int]]" = (),
    ) -> None:
        """With a `target`, it shares that one's threads, hidden states and weights."""
        count, rest = divmod(len(plan), ctypes.sizeof(OperatorRecord))
        if rest:
            raise ValueError("the plan is cut short")
        self._handle: c_void_p | None = c_void_p()
        self._library = _library()
        self._state_width: int = target._state_width if target else state_width
        sizes = _ints([threads, context, cache_bits, dense_experts, state_width])
        lent = (_LentCaches * len(caches))(
            *(_LentCaches(owner._open_handle(), n) for owner, n in caches)
        )
        self._library.es_cpu_create(
            _CpuOptions(isa.encode(), *sizes),
            plan,
            count,
            _address(weights, np.uint8, (weights.size,)),
            weights.size,
            _CpuSharing(target._open_handle(), lent, len(lent)) if target else None,
            byref(self._handle),
        )
        self._weights: list[NDArray[np.uint8]] = [weights, *(target._weights if target else ())]
        self._destroy = weakref.finalize(self, self._library.es_cpu_destroy, self._handle)
        # A daemon thread may still be inside a step at exit.
        self._destroy.atexit = False
        head = OperatorRecord.from_buffer_copy(plan[-ctypes.sizeof(OperatorRecord) :])
        self.vocab_size: int = head.output.width if head.kind == b"Head" else 0

    def close(self) -> None:
        self._handle = None
        self._destroy()
        self._weights = []

    def step(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        first_logit_row: int,
        states: StateRows = NO_STATES,
    ) -> Predictions:
        if len(states.sources) not in (0, len(tokens)):
            raise ValueError("every row needs one hidden state")
        if states.destination == ABSENT:
            raise ValueError("a row lies outside the hidden states")
        if parents is not None and len(parents) != len(tokens):
            raise ValueError("every row needs one parent")
        if not 0 <= first_logit_row <= len(tokens):
            raise ValueError("logits are asked of a missing row")
        shape = (len(tokens) - first_logit_row, TOP_K)
        ids, probabilities = np.empty(shape, np.int32), np.empty(shape, np.float32)
        self._library.es_cpu_step(
            self._open_handle(),
            _ints(tokens),
            None if parents is None else _ints(parents),
            len(tokens),
            first_logit_row,
            _ints(states.sources) if states.sources else None,
            ABSENT if states.destination is None else states.destination,
            states.is_image,
            ids.ctypes.data,
            probabilities.ctypes.data,
        )
        return Predictions(ids, probabilities)

    def watch(self, flag: c_int32 | None) -> None:
        self._library.es_cpu_watch(self._open_handle(), flag)

    def keep(self, path: Sequence[int]) -> None:
        self._library.es_cpu_keep(self._open_handle(), _ints(path), len(path))

    def rewind(self, length: int) -> int:
        reached = c_int32()
        self._library.es_cpu_rewind(self._open_handle(), length, byref(reached))
        return reached.value

    def snapshot_bytes(self) -> int:
        count = c_int64()
        self._library.es_cpu_snapshot_bytes(self._open_handle(), byref(count))
        return count.value

    def save_snapshot(self, to: NDArray[np.uint8]) -> None:
        address = _address(to, np.uint8, (self.snapshot_bytes(),))
        self._library.es_cpu_save_snapshot(self._open_handle(), address)

    def restore_snapshot(self, length: int, saved: NDArray[np.uint8]) -> None:
        address = _address(saved, np.uint8, (self.snapshot_bytes(),))
        self._library.es_cpu_restore_snapshot(self._open_handle(), *_ints([length]), address)

    def kv_block_bytes(self) -> int:
        count = c_int64()
        self._library.es_cpu_kv_block_bytes(self._open_handle(), byref(count))
        return count.value

    def save_kv_block(self, kv_block: int, to: NDArray[np.uint8]) -> None:
        address = _address(to, np.uint8, (self.kv_block_bytes(),))
        self._library.es_cpu_save_kv_block(self._open_handle(), *_ints([kv_block]), address)

    def restore_kv_block(self, length: int, saved: NDArray[np.uint8]) -> None:
        address = _address(saved, np.uint8, (self.kv_block_bytes(),))
        self._library.es_cpu_restore_kv_block(self._open_handle(), *_ints([length]), address)

    def logits(self, row: int) -> NDArray[np.float32]:
        address = c_void_p()
        self._library.es_cpu_logits(self._open_handle(), row, byref(address))
        logits = np.empty(self.vocab_size, np.float32)
        ctypes.memmove(logits.ctypes.data, address, logits.nbytes)
        return logits

    def read_states(self, start: int, count: int) -> NDArray[np.float32]:
        address, rows = self._states(start, count), np.empty((count, self._state_width), np.float32)
        ctypes.memmove(rows.ctypes.data, address, rows.nbytes)
        return rows

    def write_states(self, start: int, rows: NDArray[np.float32]) -> None:
        source = _address(rows, np.float32, (len(rows), self._state_width))
        ctypes.memmove(self._states(start, len(rows)), source, rows.nbytes)

    def _states(self, start: int, count: int) -> c_void_p:
        address = c_void_p()
        self._library.es_cpu_states(self._open_handle(), *_ints([start, count]), byref(address))
        return address

    def experts_read(self) -> int:
        count = c_int32()
        self._library.es_cpu_experts_read(self._open_handle(), byref(count))
        return count.value

    def cpu_seconds(self) -> float:
        seconds = c_double()
        self._library.es_cpu_seconds(self._open_handle(), byref(seconds))
        return seconds.value

    def use_threads(self, count: int) -> None:
        self._library.es_cpu_use_threads(self._open_handle(), count)

    def stream_weights(self, streams: int) -> None:
        self._library.es_cpu_stream_weights(self._open_handle(), streams)

    def _open_handle(self) -> c_void_p:
        if self._handle is None:
            raise BackendError("This model is closed; load it again.")
        return self._handle


class Racer:
    def __init__(self, vocab_size: int, ngram: int, max_nodes: int) -> None:
        self._handle = c_void_p()
        self._library = _library()
        self._library.es_racer_create(*_ints([vocab_size, ngram, max_nodes]), byref(self._handle))
        weakref.finalize(self, self._library.es_racer_destroy, self._handle).atexit = False
        self._tokens, self._parents = (c_int32 * MAX_TREE_ROWS)(), (c_int32 * MAX_TREE_ROWS)()

    def begin(self, prompt: Sequence[int]) -> None:
        self._library.es_racer_begin(self._handle, _ints(prompt), len(prompt))

    def extend(self, tokens: Sequence[int]) -> None:
        self._library.es_racer_extend(self._handle, _ints(tokens), len(tokens))

    def observe(self, tokens: Sequence[int], top_ids: NDArray[np.int32]) -> None:
        address = _address(top_ids, np.int32, (len(tokens), TOP_K))
        self._library.es_racer_observe(self._handle, _ints(tokens), address, len(tokens))

    def draft(self, budget: int) -> Tree:
        rows = c_int32()
        self._library.es_racer_draft(self._handle, budget, self._tokens, self._parents, byref(rows))
        return Tree(self._tokens[: rows.value], self._parents[: rows.value])


class Adaptive:
    def __init__(
        self, vocab_size: int, weights: NDArray[np.float32], prior: NDArray[np.uint32]
    ) -> None:
        # The library reads the prior in place.
        self._handle, self._prior = c_void_p(), prior
        self._library = _library()
        self._library.es_adaptive_create(
            *_ints([vocab_size]),
            _address(weights, np.float32, CHANCE_WEIGHTS),
            _address(prior, np.uint32, (len(prior), PRIOR_WORDS)),
            len(prior),
            byref(self._handle),
        )
        weakref.finalize(self, self._library.es_adaptive_destroy, self._handle).atexit = False
        self._draft: list[Any] = [(kind * MAX_TREE_ROWS)() for kind in (c_int32, c_int32, c_float)]

    def weights(self) -> NDArray[np.float32]:
        weights = np.empty(CHANCE_WEIGHTS, np.float32)
        self._library.es_adaptive_weights(self._handle, weights.ctypes.data)
        return weights

    def begin(self, history: Sequence[int], temperature: float, seed: int, image_rows: int) -> None:
        self._library.es_adaptive_begin(
            self._handle, _ints(history), len(history), temperature, seed, image_rows
        )

    def extend(self, tokens: Sequence[int]) -> None:
        self._library.es_adaptive_extend(self._handle, _ints(tokens), len(tokens))

    def observe_prompt(self, start: int, predictions: Predictions) -> None:
        rows = len(predictions.ids)
        addresses = _addresses(predictions, rows)
        self._library.es_adaptive_observe_prompt(self._handle, start, rows, *addresses)

    def observe(self, tree: Tree, predictions: Predictions) -> None:
        rows = len(tree)
        if len(tree.parents) != rows:
            raise ValueError("every row needs one parent")
        lists = _ints(tree.tokens), _ints(tree.parents)
        self._library.es_adaptive_observe(
            self._handle, *lists, rows, *_addresses(predictions, rows)
        )

    def draft(self, budget: int) -> Tree:
        rows = c_int32()
        self._library.es_adaptive_draft(self._handle, budget, *self._draft, byref(rows))
        return Tree(*(part[: rows.value] for part in self._draft))

    def merge_with_head(self, weights: NDArray[np.float32]) -> None:
        address = _address(weights, np.float32, MERGE_WEIGHTS)
        self._library.es_adaptive_merge_with_head(self._handle, address)

    def merging_weights(self) -> NDArray[np.float32]:
        weights = np.empty(MERGE_WEIGHTS, np.float32)
        self._library.es_adaptive_merging_weights(self._handle, weights.ctypes.data)
        return weights

    def frontier(self, levels: int) -> tuple[list[int], list[int], list[float]]:
        """Parents, tokens and gains."""
        count = c_int32()
        self._library.es_adaptive_frontier(self._handle, levels, *self._draft, byref(count))
        parents, tokens, gains = (part[: count.value] for part in self._draft)
        return parents, tokens, gains

    def add_guesses(self, parents: list[int], tokens: list[int], guesses: Predictions) -> None:
        rows = len(tokens)
        if len(parents) != rows:
            raise ValueError("every row needs one parent")
        lists = _ints(parents), _ints(tokens)
        self._library.es_adaptive_add_guesses(
            self._handle, *lists, rows, *_addresses(guesses, rows)
        )


def _addresses(predictions: Predictions, rows: int) -> tuple[int, int]:
    return (
        _address(predictions.ids, np.int32, (rows, TOP_K)),
        _address(predictions.probabilities, np.float32, (rows, TOP_K)),
    )
