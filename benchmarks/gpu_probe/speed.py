"""Stage 5: steps of 1 to 64 rows and prefill, whole and by operator."""

import functools
from collections.abc import Callable

from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.sizes import Sizes
from benchmarks.gpu_probe.steps import KINDS, draft, medians, part_timer, random_tokens, run_step
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.memory import cache_bytes_per_step
from edgespec.bundle.graph import Graph
from edgespec.decoding.row_costs import time_step
from edgespec.sampling import GREEDY
from edgespec.selftest.timing import time_prefill, weight_bytes_per_step


def run(session: Session) -> None:
    measure(session, Lab(session.settings))


def measure(session: Session, lab: Lab) -> None:
    """What the targets ask for comes first, in case time runs out."""
    sizes = lab.sizes
    session.figure("target", value={"model": sizes.main, "context": sizes.contexts[-1]})
    for name in sizes.dense | sizes.sparse:
        note = functools.partial(session.figure, "models", name)
        with lab.opened(name) as backend:
            if name in sizes.dense:
                measure_steps(note, backend, sizes, lab.model(name).graph)
            note("prefill", value=measure_prefill(backend, sizes))


def measure_steps(
    note: Callable[..., None], backend: GpuBackend, sizes: Sizes, graph: Graph
) -> None:
    text = random_tokens(backend, sizes.contexts[-1])
    backend.rewind(0)
    backend.append(text)
    bandwidth, plan = backend.read_bandwidth(), backend.plan
    note("bandwidth_bytes_per_s", value=bandwidth)
    for context in reversed(sizes.contexts):
        backend.append(text[backend.rewind(context) : context])
        timers = {
            (rows, rule is GREEDY): functools.partial(
                time_step, backend, draft(backend, rows), rule
            )
            for rows in sizes.rows
            for rule in (None, GREEDY)
        }
        seconds = medians(timers, 4 * sizes.timing_s)
        # A greedy step reads only half of the head, so the other kind is the measure.
        one_row = seconds[1, False]
        weights = weight_bytes_per_step(graph, expert_share=0)
        cache = cache_bytes_per_step(plan, context)
        steps = {
            rows: {
                "ms": 1e3 * seconds[rows, False],
                "greedy_ms": 1e3 * seconds[rows, True],
                "cost": seconds[rows, False] / one_row,
            }
            for rows in sizes.rows
        }
        whole = {
            "weight_bytes": weights,
            "cache_bytes": cache,
            "bandwidth_share": (weights + cache) / one_row / bandwidth,
            "rows": steps,
        }
        note("contexts", context, value=whole)
        parts = {rows: _by_operator(backend, rows, sizes) for rows in sizes.rows}
        note("contexts", context, "operator_ms", value=parts)


def measure_prefill(backend: GpuBackend, sizes: Sizes) -> dict[str, object]:
    prompt = random_tokens(backend, sizes.prompt_rows)
    timers = {
        name: functools.partial(time_prefill, backend, prompt, with_head)
        for name, with_head in {"tokens_per_s": False, "with_head_tokens_per_s": True}.items()
    }
    speeds = {name: len(prompt) / s for name, s in medians(timers, sizes.timing_s).items()}
    backend.rewind(0)
    chunk = min(len(prompt), backend.prefill_rows)
    return {**speeds, "chunk_rows": chunk, "operator_ms": _by_operator(backend, chunk, sizes)}


def _by_operator(backend: GpuBackend, rows: int, sizes: Sizes) -> dict[str, float]:
    # Routing depends on the values, which are wrong when other operators are left out.
    if backend.experts:
        return {}
    run_step(backend, rows)
    with backend.device.current():
        present = {op.kind for op in backend.plan.operators}
        timers = {kind: part_timer(backend, rows, kind) for kind in KINDS if KINDS[kind] & present}
        return {kind: 1e3 * s for kind, s in medians(timers, sizes.timing_s / 2).items()}
