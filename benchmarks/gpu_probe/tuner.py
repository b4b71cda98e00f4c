"""Stage 8: what `edgespec tune` gains on this GPU."""

import contextlib
import dataclasses

from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.steps import random_tokens
from edgespec.tuner.candidates import contests
from edgespec.tuner.run import SECONDS, TunerBuilder
from edgespec.tuner.search import Search

# The search overruns its seconds by its last compilations and its final timings.
_SHARE_OF_TIME = 0.4


def run(session: Session) -> None:
    lab, builder = Lab(session.settings), TunerBuilder(splits=False)
    sizes = lab.sizes
    with contextlib.closing(builder.open(lab.files(sizes.main), sizes.capacity)) as backend:
        default, search = backend.tuning, Search(backend, random_tokens(backend, sizes.capacity))
        every = [
            contest
            for contest in contests(builder.gpu.module_multiprocessors, splits=False)
            if sizes.tuned is None or (contest.rows, contest.setting) in sizes.tuned
        ]
        seconds = min(_SHARE_OF_TIME * session.seconds_left, SECONDS) if sizes.timing_s else 0
        tuned = search.run(every, seconds, lambda *done: session.figure("contests", value=done))
        session.figure("default", value=dataclasses.asdict(default))
        session.figure("tuned", value=dataclasses.asdict(tuned))
        for gain in search.gains(default, tuned):
            times = {"default_ms": gain.default_ms, "tuned_ms": gain.tuned_ms}
            session.figure("rows", gain.rows, value=times)
        # The search compared one setting at a time, and this compares them together.
        contested = sorted({contest.rows for contest in every})
        moved = [n for n in contested if search.bits(default, n) != search.bits(tuned, n)]
        session.check("Tuning moves no bit", f"it does at {moved[0]} rows" if moved else None)
