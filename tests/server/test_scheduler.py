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


def test_waiting_behind_equals_earns_no_turn():
    queue = Queue()
    queue.add("a", 0, long := round(3 * PATIENCE_S / STEP_S))
    for _ in range(20):
        queue.add("b", 0, 2)
    queue.run(long)
    queue.add("u", -1, 3)
    assert queue.run(4) == "uuub"


def test_a_stop_does_not_lend_the_turn_that_a_chat_owes():
    for before in range(1, round(2 * (PATIENCE_S + TURN_S) / STEP_S)):
        queue = Queue()
        queue.add("b", 5, 999)
        queue.add("c", 0, 999)
        queue.run(before)
        queue.add("s", -1, 8)
        assert queue.run(8) == "s" * 8


@pytest.mark.parametrize("seed", range(3))
def test_nobody_starves_under_ever_more_urgent_requests(seed):
    queue, chance = Queue(), random.Random(seed)
    waiting = [queue.add("a", chance.randrange(9), 3) for _ in range(3)]
    # At worst a turn is one step, after twice the patience.
    for number in range(9 * round(2 * PATIENCE_S / STEP_S + 1)):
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


def test_only_a_new_first_job_breaks_a_step_off_and_never_two_in_a_row():
    queue = Queue()
    job = queue.add("a", 0, 99)
    queue.run(1)
    queue.add("b", 0, 1)
    assert not job.preempting.value
    for is_preempted in (1, 0, 1):
        queue.add("u", -1, 1)
        assert job.preempting.value == is_preempted
        assert queue.run(2) == "ua"
        assert not job.preempting.value
