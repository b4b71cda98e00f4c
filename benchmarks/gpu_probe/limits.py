"""Stage 4: the read bandwidth, and what a launch, a wait and a sample cost."""

import contextlib
import functools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.gpu_probe.lab import BITS, Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.steps import SPIN_S, Timer, draft, graph_timer, medians
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.bandwidth import read_bandwidth, read_launch
from edgespec.backends.cuda.device import Device
from edgespec.decoding.row_costs import time_step
from edgespec.sampling import GREEDY, Rule, Sampling
from edgespec.selftest.random_model import RandomModel
from edgespec.selftest.shapes import GROUP_SIZES

_CHAINED_LAUNCHES = 200
_RULES = {
    "greedy": GREEDY,
    "top_k_and_top_p": Rule(Sampling(temperature=0.7, top_k=20, top_p=0.8)),
    "top_p": Rule(Sampling(temperature=1.0, top_p=0.95)),
}


def run(session: Session) -> None:
    lab = Lab(session.settings)
    size, seconds = lab.sizes.read_bytes, lab.sizes.timing_s
    with lab.device_with("read_memory") as device:
        # Zeros can be faster than real data.
        words = np.random.default_rng(0).integers(2**64, size=size // 8, dtype=np.uint64)
        address = device.allocate(size)
        device.upload(address, words)
        device.wait()
        session.figure("bandwidth_bytes_per_s", value=read_bandwidth(device, address, size))

        idle = replace(read_launch(address, 16, device.allocate(4)), threads=32)
        chain = graph_timer(device, [idle] * _CHAINED_LAUNCHES)
        graph = device.capture(lambda: device.launch(idle))
        timers: dict[str, Timer] = {
            "launch_gap_us": lambda: chain() / _CHAINED_LAUNCHES,
            "replay_and_sleep_us": functools.partial(_round_trip, device, graph, 0),
            "replay_and_spin_us": functools.partial(_round_trip, device, graph, SPIN_S),
        }
        for name, median in medians(timers, seconds).items():
            session.figure(name, value=1e6 * median)
    _time_samples(session, lab)


def _round_trip(device: Device, graph: object, spin_s: float) -> float:
    start = time.perf_counter()
    device.replay(graph)
    device.wait(spin_s)
    return time.perf_counter() - start


def _time_samples(session: Session, lab: Lab) -> None:
    """With the real vocabulary, but a model so narrow that little else takes time."""
    vocab_size = lab.sizes.shapes[lab.sizes.main].vocab_size
    with tempfile.TemporaryDirectory(dir=lab.work) as folder:
        model = RandomModel(Path(folder), BITS, GROUP_SIZES[BITS], 128, vocab_size, table_bits=8)
        model.finish(model.matrix(vocab_size, 128, spread=0.25, bits=8))
        with contextlib.closing(model.open(lab, 1)) as backend:
            assert isinstance(backend, GpuBackend)
            timers = {
                name: functools.partial(time_step, backend, draft(backend, 1), rule)
                for name, rule in {"no_choice": None, **_RULES}.items()
            }
            seconds = medians(timers, lab.sizes.timing_s)
    session.figure("bare_step_us", value=1e6 * seconds["no_choice"])
    added = {name: 1e6 * (seconds[name] - seconds["no_choice"]) for name in _RULES}
    session.figure("sample_us", value=added)
