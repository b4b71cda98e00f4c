"""Stage 2: what the kernels assume of the tensor cores, and what the emulator only models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Device, Launch

Array = NDArray[Any]

_KERNEL = "try_instructions"
_TRIALS = 128
_LANE = np.arange(32)[:, None]
_G, _T = _LANE // 4, _LANE % 4
# For each lane, the row and the column of each of its sums.
_SUMS = _G + 8 * (np.arange(4) // 2), 2 * _T + np.arange(4) % 2
_OUTPUTS = {"of_fp16": 4, "of_tf32": 4, "rows": 4, "columns": 4, "of_halves": 1}


def launch(device: Device, a: Array, b: Array, c: Array) -> dict[str, Array]:
    """All arrays are [trial, lane, ...]. The results are words."""
    results = {name: np.empty((len(a), 32, words), np.uint32) for name, words in _OUTPUTS.items()}
    operands = {name: np.ascontiguousarray(x) for name, x in zip("abc", (a, b, c), strict=True)}
    at = {name: device.allocate(array.nbytes) for name, array in (operands | results).items()}
    for name, array in operands.items():
        device.upload(at[name], array)
    record = arguments.InstructionArguments(**at)
    device.launch(Launch(_KERNEL, (len(a), 1, 1), 32, 32 * 16, record, overlaps=False))
    for name, array in results.items():
        device.download(array, at[name])
    device.wait()
    return results


@dataclass(frozen=True)
class Mma:
    """On whole matrices: [trial, 16, depth] times [trial, depth, 8], plus [trial, 16, 8]."""

    device: Device
    name: str
    dtype: type
    depth: int

    def __call__(self, a: Array, b: Array, c: Array) -> Array:
        per_word = self.depth // 8
        word, within = np.divmod(np.arange(4 * per_word), per_word)
        k = _T * per_word + within
        of_a = a[:, _G + 8 * (word % 2), k + self.depth // 2 * (word // 2)]
        of_b = b[:, (k + self.depth // 2 * word)[:, : 2 * per_word], _G]
        of_c = c[:, _SUMS[0], _SUMS[1]].astype(np.float32)
        words = launch(self.device, of_a.astype(self.dtype), of_b.astype(self.dtype), of_c)
        sums = np.empty(c.shape, np.float32)
        sums[:, _SUMS[0], _SUMS[1]] = words[f"of_{self.name}"].view(np.float32)
        return sums

    def operands(self, draw: Callable[[tuple[int, ...]], Array]) -> list[Array]:
        return [draw((_TRIALS, *sizes)) for sizes in [(16, self.depth), (self.depth, 8), (16, 8)]]


def _uneven(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Of magnitudes so far apart that any other order or alignment of a sum rounds differently."""
    values: Array = random.normal(size=shape) * 2.0 ** random.integers(-8, 4, shape)
    return values


def _layout(mma: Mma, random: np.random.Generator) -> tuple[Array, Array]:
    a, b, c = mma.operands(lambda shape: random.integers(-15, 16, shape))
    return mma(a, b, c), a @ b + c


def _columns(mma: Mma, random: np.random.Generator) -> tuple[Array, Array]:
    """A column moves elsewhere, among new neighbours of which one is not finite."""
    a, b, c = mma.operands(lambda shape: _uneven(random, shape))
    _, other_b, other_c = mma.operands(lambda shape: _uneven(random, shape))
    trials = np.arange(_TRIALS)
    places = trials % 8
    other_b[trials, :, (places + 1) % 8] = random.choice([np.inf, np.nan], (_TRIALS, 1))
    other_b[trials, :, places], other_c[trials, :, places] = b[:, :, 0], c[:, :, 0]
    return mma(a, other_b, other_c)[trials, :, places], mma(a, b, c)[:, :, 0]


def _rows(mma: Mma, random: np.random.Generator) -> tuple[Array, Array]:
    """The same for a row, which is what a query is."""
    a, b, c = mma.operands(lambda shape: _uneven(random, shape))
    other_a, _, other_c = mma.operands(lambda shape: _uneven(random, shape))
    trials = np.arange(_TRIALS)
    places = trials % 16
    other_a[trials, (places + 1) % 16] = random.choice([np.inf, np.nan], (_TRIALS, 1))
    other_a[trials, places], other_c[trials, places] = a[:, 0], c[:, 0]
    return mma(other_a, b, other_c)[trials, places], mma(a, b, c)[:, 0]


def _zero_weights(mma: Mma, random: np.random.Generator) -> tuple[Array, Array]:
    """A zero meets a zero, and then any finite value."""
    a, b, c = mma.operands(lambda shape: _uneven(random, shape))
    is_zero = random.random((_TRIALS, mma.depth, 1)) < 0.5
    a, b = np.where(is_zero.swapaxes(1, 2), 0, a), np.where(is_zero, 0, b)
    large_a = np.where(is_zero.swapaxes(1, 2), random.uniform(-65504, 65504, a.shape), a)
    large_b = np.where(is_zero, random.uniform(-65504, 65504, b.shape), b)
    return np.stack([mma(a, large_b, c), mma(large_a, b, c)]), np.stack([mma(a, b, c)] * 2)


def _only_zero_weights(mma: Mma, random: np.random.Generator) -> tuple[Array, Array]:
    a, b, c = mma.operands(lambda shape: _uneven(random, shape))
    return mma(0 * a, b, c), c


def _subnormals(mma: Mma, random: np.random.Generator) -> tuple[Array, Array]:
    a, b, c = mma.operands(lambda shape: random.integers(1, 16, shape))
    least = 2.0**-24
    found = [mma(a * least, b, c * least), mma(a, b * least, c * least)]
    return np.stack(found), np.stack([(a @ b + c) * least] * 2)


def _other_instructions(
    device: Device, random: np.random.Generator
) -> dict[str, tuple[Array, Array]]:
    # As in dequantising: nibbles read as subnormals, a scale and an offset.
    halves = (random.uniform(-65504, 65504, (_TRIALS, 32, 4, 2))).astype(np.float16)
    halves[:, :, 0] = random.integers(256, size=(_TRIALS, 32, 2)) * 2.0**-24
    halves[:, :, 2] = random.normal(0, 0.5, (_TRIALS, 32, 2))
    zeros = np.zeros((_TRIALS, 32, 4), np.float32)
    found = {
        name: words.view(np.float16)
        for name, words in launch(device, halves, zeros[..., :2], zeros).items()
    }
    nibbles, scales, offsets, _ = np.moveaxis(halves.astype(np.float64), 2, 0)
    matrices = halves[:, _LANE[:, 0] ^ 1].reshape(_TRIALS, 4, 8, 8)
    matrix, within = np.divmod(np.arange(8), 2)
    return {
        "ldmatrix: layout": (found["rows"], matrices[:, matrix, _G, 2 * _T + within]),
        "ldmatrix.trans: layout": (found["columns"], matrices[:, matrix, 2 * _T + within, _G]),
        "fma.f16x2: subnormals": (found["of_halves"], nibbles * scales + offsets),
    }


def run(session: Session) -> None:
    def require_equal(name: str, found: Array, expected: Array) -> None:
        wrong = np.count_nonzero(found != expected.astype(found.dtype))
        session.check(name, f"{wrong} of {found.size} results differ" if wrong else None)

    random = np.random.default_rng(0)
    trials = {
        "layout": _layout,
        "a column's bits ignore its place and neighbours": _columns,
        "a row's bits ignore its place and neighbours": _rows,
        "a zero weight hides any finite value": _zero_weights,
        "zero weights leave the sums alone": _only_zero_weights,
    }
    with Lab(session.settings).device_with(_KERNEL) as device:
        fp16, tf32 = Mma(device, "fp16", np.float16, 16), Mma(device, "tf32", np.float32, 8)
        for mma in (fp16, tf32):
            for name, trial in trials.items():
                require_equal(f"mma {mma.name}: {name}", *trial(mma, random))
        require_equal("mma fp16: subnormals", *_subnormals(fp16, random))
        for name, pair in _other_instructions(device, random).items():
            require_equal(name, *pair)
