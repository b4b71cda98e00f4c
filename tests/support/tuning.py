"""A short tuner whose times are scripted, and a cuda build that tests can start from."""

import os
import shutil
from unittest import mock

from edgespec.backends.cache import builds_folder, open_backend
from edgespec.backends.check import CHECK_CONTEXT
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.bundle.reader import Bundle
from edgespec.decoding import row_costs
from edgespec.tuner import candidates, run, search
from tests.support import sharing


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
        savings = tuning.steps[8].warp_tiles == 2, tuning.spin_s > 0
        return 0.9 ** (sum(savings) + (tuning.split_multiprocessors == 16))

    def scripted(backend, text):
        return search.Search(backend, text, scripted_clock(backend, cost))

    monkeypatch.setattr(run, "contests", lambda _, splits: contests_of(*wanted, splits=splits))
    monkeypatch.setattr(run, "Search", scripted)
    monkeypatch.setattr(search, "_LEAST_ROUNDS", 1)
    monkeypatch.setattr(search, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(row_costs, "SIZES", (1, 2))


def copy_build(bundle, tmp_path_factory):
    """Into the cache. It is for the emulator's default settings."""
    opened = Bundle(bundle)

    def build(cache):
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)):
            open_backend(CudaBuilder(1), opened, context=CHECK_CONTEXT).close()

    cache = sharing.made_once(sharing.run_folder(tmp_path_factory) / f"cuda-{opened.id}", build)
    shutil.copytree(cache / "edgespec/builds", builds_folder(), dirs_exist_ok=True)
