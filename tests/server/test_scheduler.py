"""Whose step comes next, on a clock that moves only with the steps."""

import asyncio
import random

import pytest

from edgespec.server.scheduler import PATIENCE_S, TURN_S, Job, Scheduler

STEP_S = 0.125


class Queue:
    def __init__(self):
        self.now, self.left, self.names = 0.0, {}, {}
        self.scheduler = Scheduler(lambda: self.now)

    def add(self, name, priority, steps):
        async def make():
            return Job(priority, lambda: None)

        job = asyncio.run(make())
        self.names[job], self.left[job] = name, steps
        self.scheduler.submit(job)
        return job

    def run(self, steps):
        order = ""
        while len(order) < steps and (job := self.scheduler.pick()):
            self.now, order = self.now + STEP_S, order + self.names[job]
            self.left[job] -= 1
            if job.is_abandoned or not self.left[job]:
                self.scheduler.finish(job)
        return order


def test_lower_is_sooner_and_equals_keep_their_order():
    queue = Queue()
    queue.add("a", 0, 4)
    assert queue.run(2) == "aa"
    for name, priority in zip("bcde", (0, 5, -1, -1), strict=True):
        queue.add(name, priority, 2)
    assert queue.run(1) == "d"
    queue.add("f", -7, 1)
    assert queue.run(99) == "fdeeaabbcc"


def test_the_oldest_gets_turns_which_only_its_overtaker_waits_for():
    queue, patience, turn = Queue(), round(PATIENCE_S / STEP_S), round(TURN_S / STEP_S)
    queue.add("a", 0, 999)
    queue.add("u", -1, 999)
    assert queue.run(2 * patience + turn + 1) == "u" * patience + "a" * turn + "u" * patience + "a"
    queue.add("s", -2, 2)
    assert queue.run(3) == "ssa"


@pytest.mark.parametrize("seed", range(3))
def test_nobody_starves_under_ever_more_urgent_requests(seed):
    queue, chance = Queue(), random.Random(seed)
    waiting = [queue.add("a", chance.randrange(9), 3) for _ in range(3)]
    for number in range(400):
        queue.add("u", -number, 2)
        queue.run(1)
    assert [queue.left[job] for job in waiting] == [0, 0, 0]


def test_an_abandoned_job_ends_first_and_only_if_it_has_begun():
    queue = Queue()
    begun, unbegun = queue.add("a", 0, 9), queue.add("b", 0, 9)
    queue.run(1)
    queue.add("u", -1, 2)
    queue.scheduler.abandon(begun)
    queue.scheduler.abandon(unbegun)
    assert queue.run(99) == "auu"
