"""Stage 6: PyTorch on the same shapes, in turns with our kernels.

Our products include their norm, SwiGLU and residual, and our attention its rotation and its write
to the cache. PyTorch's do none of that.
"""

import functools
import importlib.util
from collections.abc import Callable

import numpy as np

from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.steps import (
    Timer,
    medians,
    part_timer,
    random_tokens,
    run_step,
    without_overlap,
)
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.bundle.ops import Linear
from edgespec.bundle.ops.forward import product
from edgespec.selftest.random_model import relative_error

# bf16 gives about 0.005. A wrong packing gives about 1.
_ERROR_LIMIT = 0.02


def run(session: Session) -> None:
    if not importlib.util.find_spec("torch"):
        return session.skip("PyTorch", "it is not installed")
    from benchmarks.gpu_probe.torch_operators import has_cuda

    lab, device = Lab(session.settings), "cuda" if has_cuda() else "cpu"
    if device == "cpu":
        rehearsed = ", so its code was only rehearsed on the CPU" * session.settings.is_rehearsal
        session.skip("PyTorch", f"it has no CUDA{rehearsed}")
        if not rehearsed:
            return None
    session.figure("model", value=lab.sizes.main)
    session.figure("torch_device", value=device)
    for name in lab.sizes.dense:
        with lab.opened(name) as backend:
            _compare(session, lab, name, backend, device)
    return None


def _compare(session: Session, lab: Lab, name: str, backend: GpuBackend, device: str) -> None:
    from benchmarks.gpu_probe import torch_operators as theirs

    sizes, model = lab.sizes, lab.model(name)
    shape, context = sizes.shapes[name], sizes.contexts[-1]
    # Later layers repeat the first ones' weights, for both sides alike.
    matrices = [op.weight for op in model.graph.operators if isinstance(op, Linear)]
    products = {m: theirs.Int4Product(m, model.weights, device) for m in dict.fromkeys(matrices)}
    errors = []
    for matrix in matrices[: len(matrices) // shape.layers]:
        x = model.random.standard_normal((4, matrix.inputs), np.float32)
        expected = product(x, matrix, model.weights)
        errors.append(relative_error(products[matrix].of(x), expected))
    worst = float(np.max(errors))
    problem = None if worst <= _ERROR_LIMIT else "it differs from the reference"
    session.check(f"PyTorch's int4 product ({name})", problem, error=worst, limit=_ERROR_LIMIT)
    if problem:
        return

    def race(contest: str, kind: str, rows: int, operators: list[Callable[[], object]]) -> None:
        their_timer = theirs.timer(operators, device)
        result = _race(backend, kind, rows, their_timer, sizes.timing_s)
        session.figure("models", name, contest, rows, value=result)

    backend.append(random_tokens(backend, context))
    for rows in sizes.rows:
        race("int4_products", "products", rows, [products[m].at(rows) for m in matrices])
    for rows in sizes.rows:
        layers = [theirs.attention(shape, rows, context, device) for _ in range(shape.layers)]
        race("attention", "attention", rows, layers)
    rows = sizes.prompt_rows
    in_fp16 = {matrix: theirs.fp16_product(matrix, rows, device) for matrix in products}
    race("fp16_products", "products", rows, [in_fp16[matrix] for matrix in matrices])


def _race(
    backend: GpuBackend, kind: str, rows: int, theirs: Timer, seconds: float
) -> dict[str, float]:
    run_step(backend, rows)
    ours = functools.partial(part_timer, backend, rows, kind)
    with backend.device.current():
        timers = {
            "ours_ms": ours(),
            "ours_without_overlap_ms": ours(without_overlap(backend.tuning)),
            "theirs_ms": theirs,
        }
        ms = {name: 1e3 * median for name, median in medians(timers, seconds).items()}
    return ms | {"speed_ratio": ms["theirs_ms"] / ms["ours_ms"]}
