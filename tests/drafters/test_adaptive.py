"""racer-adaptive on worked examples, its sizing, and every drafter's memory."""

import json
import subprocess
import sys

import numpy as np
import pytest

from edgespec.decoding.chance_sizer import ChanceTreeSizer
from edgespec.decoding.row_costs import SIZES
from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.select import readers_of
from edgespec.native import binding
from edgespec.sampling import Sampling
from edgespec.tree import Predictions, Tree
from tests.support.drafters import paths, predicting
from tests.support.marks import exhaustive_only
from tests.support.targets import REPOSITORY


def test_with_no_evidence_it_proposes_nothing():
    drafter = AdaptiveRacer(100)
    drafter.begin([1, 2, 3])
    assert drafter.draft(64).tokens == [3]


def test_a_long_match_becomes_a_likely_chain():
    text, drafter = list(range(10, 50)), AdaptiveRacer(100)
    drafter.begin([*text, *text[:20]])
    drafter.observe_prompt(0, text, predicting([token + 1 for token in text]))
    tree = drafter.draft(5)
    assert (tree.tokens, tree.parents) == ([29, 30, 31, 32, 33], [-1, 0, 1, 2, 3])
    assert tree.chances[-1] > 0.5


def test_the_longer_context_decides_between_predictions():
    drafter = AdaptiveRacer(100)
    for history, best in [([1, 2, 3, 9], 20), ([5, 6, 7, 9], 40)]:
        drafter.begin(history)
        drafter.observe(Tree.chain([9]), predicting([best]))
    for history, best in [([1, 2, 3, 9], 20), ([5, 6, 7, 9], 40)]:
        drafter.begin(history)
        assert paths(drafter.draft(2)) == {(best,)}


def test_it_learns_from_rejected_rows():
    drafter = AdaptiveRacer(100)
    drafter.begin([1])
    drafter.observe(Tree([1, 70], [-1, 0]), predicting([10, 80]))
    drafter.extend([10, 70])
    assert paths(drafter.draft(2)) == {(80,)}


def play(drafter, logits, sampling, steps):
    """Against a model of token pairs. Returns the expected and the accepted tokens of each step."""
    ids = np.argsort(-logits, axis=1)[:, :8].astype(np.int32)
    shares = np.take_along_axis(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), ids, 1)
    record, none = binding.SamplingRecord(**vars(sampling)), np.empty(0, np.int32)
    length, results = 1, []
    drafter.begin([0])
    for _ in range(steps):
        tree, row, chosen = drafter.draft(8), 0, []
        assert tree.chances == sorted(tree.chances, reverse=True)
        while row is not None:
            chosen.append(
                binding.sample(logits[tree.tokens[row]], record, length + len(chosen), none)
            )
            row = tree.child(row, chosen[-1])
        drafter.observe(tree, Predictions(ids[tree.tokens], shares[tree.tokens]))
        drafter.extend(chosen)
        length += len(chosen)
        results.append((sum(tree.chances), len(chosen)))
    return np.mean(results[steps // 2 :], axis=0)


def test_knowing_the_noise_pays_and_chances_are_calibrated():
    logits = np.random.default_rng(0).normal(0, 3, (60, 60)).astype(np.float32)
    accepted = {}
    for told in (1, 2):
        drafter = AdaptiveRacer(60)
        drafter.sampling = Sampling(temperature=1, seed=told)
        expected, accepted[told] = play(drafter, logits, Sampling(temperature=1, seed=1), 1500)
        if told == 1:
            assert expected == pytest.approx(accepted[1], rel=0.25)
    assert accepted[1] > 1.5 * accepted[2]


def test_wrong_arguments_and_spoilt_rows():
    drafter, spoilt = AdaptiveRacer(20), predicting([5])
    spoilt.probabilities[:] = np.nan
    with pytest.raises(ValueError, match="needs a history"):
        drafter.draft(4)
    drafter.begin([1])
    drafter.observe(Tree.chain([1]), spoilt)
    assert len(drafter.draft(4)) == 1
    for call in (
        lambda: drafter.extend([20]),
        lambda: drafter.draft(65),
        lambda: drafter.observe(Tree([1, 2], [-1, 1]), predicting([1, 1])),
        lambda: drafter.observe(Tree.chain([1]), predicting([19])),
        lambda: drafter.observe_prompt(1, [1], predicting([1])),
    ):
        with pytest.raises(ValueError, match=r"vocabulary|64 rows|parents|history"):
            call()


def chain_with(chance):
    tree = Tree.chain([0] * 64)
    return Tree(tree.tokens, tree.parents, [chance**row for row in range(64)])


def test_a_draft_is_cut_where_a_row_costs_more_than_it_brings():
    costs = {rows: 0.8 + 0.2 * rows for rows in SIZES[:6]}
    sizes = [len(ChanceTreeSizer(costs).rows_to_verify(chain_with(p))) for p in (0.1, 0.5, 0.8, 1)]
    assert sizes == [1, 3, 6, 64]


def test_costs_follow_live_times_in_both_directions():
    sizer, draft = ChanceTreeSizer({rows: 0.98 + 0.02 * rows for rows in SIZES}), chain_with(0.5)

    random = np.random.default_rng(0)

    def usual_size(per_row):
        sizes = []
        for _ in range(3000):
            sizes.append(len(sizer.rows_to_verify(draft)))
            sizer.learn_time(sizes[-1], 0.01 * (1 + per_row * (sizes[-1] - 1)))
            sizer.learn(draft, [0] * min(int(random.geometric(0.5)), sizes[-1]))
        return np.median(sizes[-100:])

    assert usual_size(0.02) >= 4
    assert usual_size(1.0) == 1
    assert usual_size(0.02) >= 4


_MILLION_TOKENS = """
import gc, json, sys, numpy as np, psutil
from edgespec.drafters.select import Resources, make_drafter
from edgespec.tree import Tree
from tests.support.drafters import predicting
from tests.support.guessers import FunctionGuesser
resources = Resources(5008, draft_head=FunctionGuesser())
gc.disable()  # it would only slow the test, and could hide cycles
drafter, random, sizes = make_drafter(sys.argv[1], resources), np.random.default_rng(0), []
for request in range(1000):
    tokens = random.integers(5000, size=1000).tolist()
    drafter.begin(tokens[:40])
    drafter.observe(Tree.chain(tokens[39:79]), predicting(tokens[40:80]))
    drafter.extend(tokens[40:])
    drafter.draft(64)
    resources.draft_head.calls.clear()
    sizes.append(psutil.Process().memory_info().rss)
print(json.dumps([max(sizes[:300]), max(sizes)]))
"""


@pytest.mark.parametrize(
    "name", [exhaustive_only(n) if n == "pia" else n for n in readers_of("drafter_state")]
)
def test_memory_stays_flat_over_a_million_tokens(name):
    output = subprocess.check_output([sys.executable, "-c", _MILLION_TOKENS, name], cwd=REPOSITORY)
    early, last = json.loads(output)
    assert last - early < 3e6
