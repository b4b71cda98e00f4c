"""The thread governor on simulated machines, and the pool when its threads come and go."""

import random
import statistics
import threading
import time

import numpy as np
import pytest

from edgespec.backends.cpu.governor import ThreadGovernor
from edgespec.load_options import LoadOptions
from edgespec.opening import open_model
from edgespec.tree import Tree


def simulate(governor, speed, cores, seconds=60):
    """The threads of each step. `speed` of a count of threads is relative to one."""
    chance, used = random.Random(0), []
    while seconds > 0:
        rows, threads = chance.choice([1, 2, 4, 8]), governor.threads
        step_s = 0.02 * (1 + rows / 8) / speed(threads) * chance.uniform(0.95, 1.05)
        governor.record(rows, step_s, step_s * min(threads, cores))
        used.append(threads)
        seconds -= step_s
    return used


def test_a_free_machine_is_never_tried_with_fewer():
    assert set(simulate(ThreadGovernor(6), lambda n: n**0.5, cores=6)) == {6}


@pytest.mark.parametrize(
    ("most", "cores", "speed", "best"),
    [
        (2, 1.5, lambda n: {1: 1, 2: 0.7}[n], 1),
        (2, 1.5, lambda n: {1: 1, 2: 1.3}[n], 2),
        (12, 4, lambda n: n if n <= 4 else 3, 4),
        (8, 2, lambda n: min(n, 2), 2),  # a quota
    ],
)
def test_it_settles_on_the_fastest_and_then_the_fewest(most, cores, speed, best):
    used = simulate(ThreadGovernor(most), speed, cores)
    assert used.count(best) > 0.85 * len(used)


def test_it_takes_the_cores_back():
    governor = ThreadGovernor(6)
    assert statistics.mode(simulate(governor, lambda n: 1 / n, cores=1)) == 1
    assert set(simulate(governor, lambda n: n, cores=6, seconds=12)[-100:]) == {6}


def test_a_lasting_shortfall_does_not_hold_it_down():
    governor = ThreadGovernor(8)
    assert statistics.mode(simulate(governor, lambda n: min(n, 4 / n), cores=2)) == 2
    record = governor.record
    governor.record = lambda rows, seconds, cpu_seconds: record(rows, seconds, 0.85 * cpu_seconds)
    assert statistics.mode(simulate(governor, lambda n: n, cores=8)) == 8


def test_slow_steps_are_compared_too():
    used = simulate(ThreadGovernor(2), lambda n: 0.05 / n, cores=1.5, seconds=2000)
    assert used.count(1) > 0.9 * len(used)


def test_other_threads_time_is_not_counted(bundle):
    model = open_model(bundle, LoadOptions(threads=1)).backend._model
    other = threading.Thread(target=lambda: sum(range(3_000_000)))
    before, process_before = model.cpu_seconds(), time.process_time()
    other.start()
    other.join()
    assert 0 < model.cpu_seconds() - before < (time.process_time() - process_before) / 2


def test_logits_do_not_depend_on_which_threads_take_part(bundle, monkeypatch):
    """Nine threads outnumber the cores, so they also lose them at any point."""
    one, many = (open_model(bundle, LoadOptions(threads=threads)).backend for threads in (1, 9))
    chance = random.Random(0)
    monkeypatch.setattr(ThreadGovernor, "threads", property(lambda _: chance.randint(1, 9)))
    one._model.use_threads = lambda _: None
    for _ in range(100):
        tree = Tree.chain([chance.randrange(100) for _ in range(chance.randint(1, 12))])
        for backend in (one, many):
            backend.verify(tree)
        np.testing.assert_array_equal(one.logits(len(tree) - 1), many.logits(len(tree) - 1))
        for backend in (one, many):
            backend.keep([0])
