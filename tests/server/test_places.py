"""The bound on the bytes that waiting requests hold."""

import contextlib
import random

import pytest

from edgespec.server.places import Places
from edgespec.server.refusals import ApiError

MIB = 1 << 20


@pytest.fixture
def enter():
    places = Places(1000)

    def admit(priority, *sizes):
        with contextlib.suppress(ApiError), contextlib.ExitStack() as own:
            hold = own.enter_context(places.take(priority))
            for size in sizes:
                hold(size * MIB)
            waiting.push(own.pop_all())
            return True
        return False

    with contextlib.ExitStack() as waiting:
        admit.end_all = waiting.close
        yield admit


def test_large_requests_keep_out_neither_usual_nor_urgent_ones(enter):
    for priority in (0, -1):
        assert [enter(priority, 1, 15) for _ in range(4)] == [True] * 3 + [False]
    assert enter(-2, 16)
    assert all(enter(5, 4) for _ in range(32))
    assert not enter(-3, 16)
    enter.end_all()
    assert enter(0, 16, 32, 22)


def test_no_order_of_priorities_evades_the_bound(enter):
    rng = random.Random(0)
    asked = [(rng.randint(-5, 5) - turn, rng.randint(5, 70)) for turn in range(200)]
    assert 96 < sum(size for priority, size in asked if enter(priority, size)) <= 96 + 70


def test_a_full_queue_names_its_setting_and_claims_no_count():
    places = Places(0)
    with places.take(0), pytest.raises(ApiError, match="full, with max_queue = 0"), places.take(0):
        pass
