import numpy as np
import pytest

import edgespec
from edgespec import model_factory
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.decoding import row_costs
from edgespec.decoding.tree_size import MeasuredTreeSizer
from tests.support.drafters import ScriptedDrafter
from tests.support.graphs import random_tree

WITHOUT_VNNI = {1: 1.0, 2: 1.05, 3: 1.1, 4: 1.15, 6: 1.5, 8: 1.9, 12: 2.6}
WITH_VNNI = {1: 1.0, 2: 1.02, 3: 1.04, 4: 1.05, 6: 1.08, 8: 1.1, 12: 1.4, 16: 1.7, 24: 2.4}


@pytest.mark.parametrize(
    ("costs", "rows"),
    [
        (WITHOUT_VNNI, 4),
        (WITH_VNNI, 8),
        (dict.fromkeys(row_costs.SIZES, 1.0), 64),
        ({1: 1, 2: 2}, 1),
    ],
)
def test_the_size_follows_the_costs(costs, rows):
    sizer = MeasuredTreeSizer(costs)
    assert len(sizer.rows_to_verify(row_costs.bushy_tree(sizer.rows_to_draft()))) == rows


def test_trees_shrink_to_one_row_on_unpredictable_text_and_grow_back(bundle, monkeypatch):
    options = {"max_tokens": 400, "temperature": 1, "seed": 1}
    expected = edgespec.load(bundle, drafter="none").generate("Hi", **options).token_ids
    assert len(expected) == 400
    wrong_then_right = [token + 1 & 255 for token in expected[:150]] + expected[150:]
    monkeypatch.setattr(model_factory, "row_costs", lambda *_: WITHOUT_VNNI)
    model = edgespec.load(bundle, drafter=ScriptedDrafter(wrong_then_right))
    sizes, verify = [], CpuBackend.verify
    monkeypatch.setattr(CpuBackend, "verify", lambda *a: (sizes.append(len(a[1])), verify(*a))[1])
    assert model.generate("Hi", **options).token_ids == expected
    assert sizes[0] == 4
    assert set(sizes[70:145]) == {1}
    assert max(sizes[150:]) >= 4
    assert len(sizes) < 250


def test_costs_are_relative_and_stop_where_they_are_hopeless(bundle, monkeypatch):
    monkeypatch.setattr(row_costs, "time_step", lambda _, tree: 0.008 + 0.002 * len(tree))
    backend = edgespec.load(bundle, drafter="none")._decoder.backend
    costs = row_costs.measure_row_costs(backend, [3, 4, 5])
    assert costs == pytest.approx({1: 1, 2: 1.2, 3: 1.4, 4: 1.6, 6: 2, 8: 2.4, 12: 3.2})


def test_cutting_a_tree_keeps_exactly_its_short_paths():
    def spellings(tree):
        return [[tree.tokens[r] for r in tree.path_to(row)] for row in range(len(tree))]

    random = np.random.default_rng(0)
    for _ in range(200):
        tree, levels = random_tree(random, int(random.integers(1, 65))), random.integers(1, 9)
        assert spellings(tree.cut_to(levels)) == [s for s in spellings(tree) if len(s) <= levels]
