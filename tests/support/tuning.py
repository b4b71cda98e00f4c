"""A short tuner whose times are scripted."""

from edgespec.decoding import row_costs
from edgespec.tuner import candidates, run, search


def contests_of(*wanted, splits=True):
    """By setting and rows, on the emulator's four multiprocessors."""
    every = candidates.contests(4, splits=splits)
    return [contest for contest in every if (contest.setting, contest.rows) in wanted]


def scripted_clock(backend, cost):
    """Between two readings pass `cost(tuning)` seconds, for the tuning of the last step."""
    now = 0.0

    def clock():
        nonlocal now
        now += cost(backend.tuning)
        return now

    return clock


def script_the_tuner(monkeypatch, *wanted):
    """Two tiles at 8 rows, spinning and a splitting for 16 each save a tenth."""
    wanted = wanted or [("warp_tiles", 8), ("spin_s", 1)]

    def cost(tuning):
        savings = tuning.steps[8].warp_tiles == 2, tuning.spin_s == 0.003
        return 0.9 ** (sum(savings) + (tuning.split_multiprocessors == 16))

    def scripted(backend, text):
        return search.Search(backend, text, scripted_clock(backend, cost))

    monkeypatch.setattr(run, "contests", lambda _, splits: contests_of(*wanted, splits=splits))
    monkeypatch.setattr(run, "Search", scripted)
    monkeypatch.setattr(search, "_LEAST_ROUNDS", 1)
    monkeypatch.setattr(search, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(row_costs, "SIZES", (1, 2))
