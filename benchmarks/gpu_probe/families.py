"""Stage 10: equal bits and speed on the shapes of Qwen3.5, Gemma and LFM2."""

import functools
from dataclasses import replace

from benchmarks.gpu_probe import equal_bits, speed
from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from edgespec.tree import MAX_TREE_ROWS

_MOST_REPLAYS = 100


def run(session: Session) -> None:
    lab = Lab(session.settings)
    sizes = replace(
        lab.sizes,
        contexts=lab.sizes.contexts[-1:],
        equal_rows=tuple(sorted({*lab.sizes.rows, MAX_TREE_ROWS + 1, lab.sizes.prompt_rows})),
        replays=min(lab.sizes.replays, _MOST_REPLAYS),
        timing_s=lab.sizes.timing_s / 2,
    )
    for name in sizes.families:
        note = functools.partial(session.figure, "models", name)
        with lab.opened(name) as backend:
            equal_bits.check_model(session, backend, sizes, f"{equal_bits.PREFIX} of {name}")
            speed.measure_steps(note, backend, sizes, lab.model(name).graph)
            note("prefill", value=speed.measure_prefill(backend, sizes))
