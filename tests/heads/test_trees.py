"""Each method's tree against its definition, with guesses that are a function of the path."""

import heapq
import math

import numpy as np
import pytest

from edgespec.drafters.base import check_draft
from edgespec.drafters.select import DRAFTERS, readers_of
from edgespec.native import binding
from edgespec.sampling import Sampling
from tests.support.drafters import paths
from tests.support.guessers import FunctionGuesser, random_guesses

ALONE = [name for name in readers_of("draft_head") if name != "racer-merged"]


def draft(name, budget, head=None, history=(3, 7), sampling=None):
    drafter = DRAFTERS[name](head or FunctionGuesser(verifier=other_guesses))
    drafter.sampling = sampling or Sampling()
    drafter.begin(list(history))
    tree = drafter.draft(budget)
    check_draft(tree, history[-1], budget, 50)
    return tree


def other_guesses(path):
    return random_guesses((99, *path))


def children(path, score=1.0, function=random_guesses):
    ids, probabilities = function(path)
    return [(score * p, (*path, int(t))) for t, p in zip(ids, probabilities, strict=True)]


def ranks(tree):
    """For each row, the rank of every token on its path."""
    root = tree.tokens[0]
    return {
        tuple(random_guesses((root, *path[:n]))[0].tolist().index(t) for n, t in enumerate(path))
        for path in paths(tree)
    }


@pytest.mark.parametrize("name", ALONE)
def test_any_budget_and_room_gives_a_sound_tree(name):
    for root, budget, levels in zip(
        range(40), [1, 2, 3, 9, 64] * 8, [0, 1, 2, 8] * 10, strict=True
    ):
        head = FunctionGuesser(most_levels=levels, verifier=other_guesses)
        sampling = Sampling(temperature=root % 3 / 2, seed=root)
        tree = draft(name, budget, head, [root], sampling)
        assert len(paths(tree)) == len(tree) - 1
        assert max(tree.depths()) <= levels
        assert (len(tree) > 1) == (budget > 1 and levels > 0)
        assert not tree.chances or tree.chances == sorted(tree.chances, reverse=True)


def test_the_fixed_trees_have_their_published_shapes():
    eagle, medusa = draft("eagle", 64), draft("medusa", 64)
    assert np.bincount(eagle.depths()).tolist() == [1, 4, 8, 8, 3, 2]
    assert {(0, 0, 0, 0, 1), (3, 0), (1, 1), (0, 2, 1)} <= ranks(eagle)
    # Of its 64 rows, those with a ninth or tenth choice on their path are left out.
    assert np.bincount(medusa.depths()).tolist() == [1, 8, 24, 21, 2]
    assert ranks(draft("medusa", 4)) == {(0,), (0, 0), (1,)}


@pytest.mark.parametrize("budget", [2, 8, 16, 60])
def test_eagle2_keeps_the_best_of_all_that_its_full_search_records(budget):
    for root in range(12):
        recorded = frontier = children((root,))
        for _ in range(5):
            found = [c for score, path in sorted(frontier)[-8:] for c in children(path, score)]
            recorded, frontier = recorded + found, found
        best = sorted(recorded)[1 - budget :]
        tree = draft("eagle2", budget, history=[root])
        assert paths(tree) == {path[1:] for _, path in best}
        assert tree.chances[1:] == pytest.approx([score for score, _ in best[::-1]], rel=1e-4)


def test_ddtree_has_the_likeliest_paths_through_the_slots():
    def by_slot(path):
        return random_guesses([len(path)])

    every = level = [(1.0, (7,))]
    for _ in range(4):
        level = [child for score, path in level for child in children(path, score, by_slot)]
        every = every + level
    tree = draft("dflash", 40, FunctionGuesser(by_slot, most_levels=4))
    assert paths(tree) == {path[1:] for _, path in heapq.nlargest(40, every)[1:]}


@pytest.mark.parametrize(
    ("sureties", "length"), [([0.5], 1), ([0.9, 0.61, 0.59], 3), ([0.7] * 8, 6)]
)
def test_kangaroo_stops_after_its_first_doubtful_token(sureties, length):
    head = FunctionGuesser(lambda p: (np.arange(8) + len(p), [sureties[len(p) - 1]] + [0.01] * 7))
    assert draft("kangaroo", 64, head).tokens == [7, *range(1, length + 1)]


def test_cats_adds_the_verifiers_corrections_and_what_follows_them():
    def verifier(path):
        return other_guesses(path) if len(path) == 3 else random_guesses(path)

    chain = [(1.0, (7,))]
    for _ in range(5):
        chain.append(children(chain[-1][1], chain[-1][0])[0])
    score, parent = chain[2]
    corrected = (*parent, int(verifier(parent)[0][0]))
    branch = [(score * math.e**2, corrected), *children(corrected, score * math.e**2)]
    whole = {path[1:] for _, path in chain[1:]}
    head = FunctionGuesser(verifier=verifier)
    assert paths(draft("cats", 64, head)) == whole | {path[1:] for _, path in branch[:2]}
    assert paths(draft("cats", 6, head)) == whole

    others = [
        c for score, path in chain[:-1] for c in children(path, score)[1:] if c[1] != corrected
    ]
    best = heapq.nlargest(40 - 6, branch + others)
    assert paths(draft("cats-tree", 64, head)) == whole | {path[1:] for _, path in best}


def test_sam_eagle_leaves_the_head_alone_after_a_long_match():
    head, text = FunctionGuesser(), list(range(10, 30))
    assert draft("sam-eagle", 8, head, text + text[:5]).tokens == text[4:12]
    assert not head.calls
    short = text + text[:4]
    assert paths(draft("sam-eagle", 8, head, short)) == paths(draft("eagle2", 8, history=short))


def test_a_sampled_draft_is_what_a_target_with_the_heads_probabilities_would_choose():
    for seed in range(30):
        sampling = Sampling(temperature=0.7, seed=seed)
        chain = draft("cats", 6, sampling=sampling).tokens
        for depth in range(5):
            logits = np.full(50, -1e9, np.float32)
            ids, probabilities = random_guesses(chain[: depth + 1])
            logits[ids] = np.log(probabilities + 1e-30)
            record = binding.SamplingRecord(**vars(sampling))
            assert chain[depth + 1] == binding.sample(
                logits, record, 2 + depth, np.empty(0, np.int32)
            )
