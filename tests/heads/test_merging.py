"""The merged drafter, on a text of chance that only a head can know, and with a made-up clock."""

import numpy as np
import pytest

from edgespec.decoding.chance_sizer import ChanceTreeSizer
from edgespec.drafters import merged
from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.base import check_draft
from edgespec.drafters.merged import MergedRacer
from edgespec.native import binding
from edgespec.tree import Predictions
from tests.support.guessers import FunctionGuesser, random_guesses

VOCAB_SIZE = 3000
SHARES = [0.8, 0.1, 0.04, 0.02, 0.01, 0.005, 0.002, 0.001]
NOVEL = np.random.default_rng(0).integers(VOCAB_SIZE, size=9000).tolist()
REPEATED = NOVEL[:40] * 300


class Simulation:
    """A step takes a second."""

    def __init__(self, monkeypatch, text, knows, round_seconds):
        self.text, self.knows, self.round_seconds, self.clock = text, knows, round_seconds, 0.0
        monkeypatch.setattr(merged, "time", self)
        self.head = FunctionGuesser(self.guess)

    def perf_counter(self):
        return self.clock + self.round_seconds * len(self.head.calls)

    def guess(self, path):
        ids, _ = random_guesses((self.head.history_length, *path), VOCAB_SIZE)
        token = self.text[self.head.history_length + len(path) - 1]
        return ([token, *ids[ids != token][:7]] if self.knows else ids), SHARES

    def run(self, drafter, steps, step_seconds=1.0):
        """Tokens per step."""
        drafter.begin(self.text[:1])
        length = 1
        for _ in range(steps):
            drafter.step_seconds, self.clock = step_seconds, self.clock + 1
            tree = drafter.draft(8)
            check_draft(tree, self.text[length - 1], 8, VOCAB_SIZE)
            # After a wrong token, the target goes another way.
            rows = zip(tree.tokens, (length + depth for depth in tree.depths()), strict=True)
            best = np.int32([self.text[at] + token - self.text[at - 1] for token, at in rows])
            ids = (best[:, None] + np.arange(8, dtype=np.int32)) % VOCAB_SIZE
            drafter.observe(tree, Predictions(ids, np.tile(np.float32(SHARES), (len(tree), 1))))
            row, count = 0, 0
            while row is not None:
                row, count = tree.child(row, self.text[length + count]), count + 1
            drafter.extend(self.text[length : length + count])
            length += count
        return (length - 1) / steps


def test_a_head_that_knows_more_is_followed_deep(monkeypatch):
    simulation = Simulation(monkeypatch, NOVEL, knows=True, round_seconds=0.05)
    assert simulation.run(AdaptiveRacer(VOCAB_SIZE), 200) < 1.1
    assert simulation.run(MergedRacer(VOCAB_SIZE, simulation.head), 200) > 5


@pytest.mark.parametrize(
    ("text", "knows", "round_seconds"),
    [(NOVEL, False, 0.1), (REPEATED, False, 0.1), (REPEATED, True, 0.1), (NOVEL, True, 1.5)],
    ids=["useless", "misleading", "redundant", "too slow"],
)
def test_a_head_that_does_not_pay_rests_but_is_still_probed(
    monkeypatch, text, knows, round_seconds
):
    simulation = Simulation(monkeypatch, text, knows, round_seconds)
    alone = simulation.run(AdaptiveRacer(VOCAB_SIZE), 500)
    drafter = MergedRacer(VOCAB_SIZE, simulation.head)
    simulation.run(drafter, 400)
    simulation.head.calls.clear()
    simulation.text = text[::-1] if text is NOVEL else text
    assert simulation.run(drafter, 1000) >= 0.99 * alone
    assert 0 < round_seconds * len(simulation.head.calls) <= 0.01 * 1000


def test_a_resting_head_wakes_when_it_starts_to_pay(monkeypatch):
    simulation = Simulation(monkeypatch, NOVEL[::-1], knows=False, round_seconds=0.05)
    drafter = MergedRacer(VOCAB_SIZE, simulation.head)
    simulation.run(drafter, 500)
    simulation.text, simulation.knows = NOVEL, True
    assert simulation.run(drafter, 800) > 2


def test_without_a_steps_time_the_drafts_do_not_depend_on_times(monkeypatch):
    runs = [Simulation(monkeypatch, NOVEL, True, seconds) for seconds in (0.001, 50)]
    for simulation in runs:
        monkeypatch.setattr(merged, "time", simulation)
        simulation.run(MergedRacer(VOCAB_SIZE, simulation.head), 30, step_seconds=None)
    assert runs[0].head.calls == runs[1].head.calls != []


def test_the_sizer_counts_the_time_of_drafting():
    def seconds(drafting_s, follows_times=True):
        sizer = ChanceTreeSizer({1: 1.0, 2: 1.1}, follows_times=follows_times)
        for _ in range(400):
            sizer.learn_time(1, 0.01, drafting_s)
        return sizer.step_seconds

    assert (seconds(0.0), seconds(0.005)) == pytest.approx((0.01, 0.015), rel=0.01)
    assert seconds(0.0, follows_times=False) is None


@pytest.mark.parametrize(
    ("parents", "id_"), [([0], 1), ([-2], 1), ([-1, -1], 1), ([-1], VOCAB_SIZE)]
)
def test_the_library_refuses_guesses_that_form_no_tree(parents, id_):
    drafter = MergedRacer(VOCAB_SIZE, FunctionGuesser())
    drafter.begin([5])
    shape = len(parents), 8
    guesses = Predictions(np.full(shape, id_, np.int32), np.zeros(shape, np.float32))
    with pytest.raises(ValueError, match=r"tree|vocabulary"):
        drafter._native.add_guesses(parents, [5] * len(parents), guesses)
    with pytest.raises(ValueError, match="no head"):
        binding.Adaptive.frontier(AdaptiveRacer(VOCAB_SIZE)._native, 1)
